"""`.tpusignore`, which has the last word on which files are synced."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from launcher.common.errors import UsageError

OWN_FILE = ".tpusignore"
NEVER_USEFUL = {"__pycache__", ".DS_Store"}
ALWAYS_WANTED = {
    ".python-version",
    "uv.lock",
    "poetry.lock",
    "pdm.lock",
    "requirements.txt",
}  # even if git ignores them
_END = "\0"  # in no file's name


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").splitlines()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return []
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8, so what it excludes is unclear. Save it as UTF-8.") from error


def check_for_git(path: Path) -> None:
    """git passes over a .gitignore in UTF-16, or with bare CRs, without a word. Its files would then be sent."""
    if _lines(path) and re.search(rb"\r[^\r\n\]]", path.read_bytes()):  # macOS's template has Icon[CR]
        raise UsageError(f"{path} ends its lines with CR alone, which git does not read. Save it with LF or CRLF.")


class _Rule(NamedTuple):
    regex: re.Pattern[str]
    ignores: bool
    folders_only: bool


def _rule(line: str) -> _Rule | None:
    """One line of an ignore file.

    pathspec's patterns also match all that is below a folder, which git's do not. So patterns and paths both get
    `_END` as a last segment, which makes a pattern match only the entry itself.
    """
    from pathspec import lookup_pattern

    text = re.sub(r"(?<!\\) +$", "", line).removeprefix("!")
    body = text.removesuffix("/")
    if line.startswith("#") or not body:
        return None
    body = (body if "/" in body else f"**/{body}") + "/*" * body.endswith("/**")
    try:
        regex = lookup_pattern("gitignore")(f"/{body.lstrip('/')}/{_END}").regex  # type: ignore[attr-defined]
    except (ValueError, re.error):  # git, too, passes over a line that it cannot read
        return None
    return _Rule(regex, not line.startswith("!"), text.endswith("/")) if regex else None


class OwnRules:
    """Its lines mean what a .gitignore's do, but one that starts with ! also brings back what git leaves out."""

    def __init__(self, root: Path) -> None:
        lines = _lines(root / OWN_FILE)
        self.rules = [rule for line in reversed(lines) if (rule := _rule(line))]
        self.negations = [line[1:].strip().strip("/").split("/") for line in lines if line[:1] == "!"]

    def ignores(self, path: str) -> bool | None:
        """What the file says of the entry, or else of the nearest folder above it. A folder's ends in a slash."""
        while self.rules and path:
            is_folder, pinned = path.endswith("/"), f"{path.removesuffix('/')}/{_END}"
            for rule in self.rules:
                if (is_folder or not rule.folders_only) and rule.regex.match(pinned):
                    return rule.ignores
            path = path[: path.rfind("/", 0, -1) + 1]
        return None

    def names(self, path: str) -> bool:
        """Whether a line asks for this very file, and not just for a folder that it is in."""
        name = path.rstrip("/").rpartition("/")[2]
        asked = any(parts[-1].strip("*") and fnmatchcase(name, parts[-1]) for parts in self.negations)
        return asked and self.ignores(path) is False

    def reaches_into(self, folder: str) -> bool:
        """Whether a line brings back something inside this ignored folder."""
        inside = folder.rstrip("/").split("/")
        for parts in self.negations:
            fixed = parts[: parts.index("**")] if "**" in parts else parts[:-1]
            if fixed and (len(inside) <= len(fixed) or "**" in parts) and all(map(fnmatchcase, inside, fixed)):
                return True
        return False
