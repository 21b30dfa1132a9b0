"""What a sync leaves out: judging paths that are not on this computer, and telling the user of those that matter."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.common.phrases import shortened
from launcher.common.progress import log
from launcher.host.patterns import has_private_name
from launcher.project import git
from launcher.project.ignore import ALWAYS_WANTED, OWN_FILE, OwnRules
from launcher.project.tree import Tree

_MISSING_FILE = r"""(?:No such file or directory|not found|does not exist|can't open file):? ['"]([^'"\n]+)['"]"""
_MISSING_MODULE = r"No module named '([\w.]+)'"


def excluded(root: Path, paths: Iterable[str]) -> set[str]:
    """Those that a sync would leave out, were they here."""
    own, views = OwnRules(root), {"": git.View(root)}
    asked: dict[str, list[str]] = {}  # by the repository or submodule that has the say
    found = set()
    for path in paths:
        parts, inside = re.findall(r"[^/]+/?", path), ""
        for end in range(1, len(parts) + 1):
            here = "".join(parts[:end])
            if has_private_name(parts[end - 1].rstrip("/")) and not own.names(here):
                found.add(path)
            if here != path and git.is_top(root / here):
                inside = here
            elif here != path and (root / here).is_symlink():  # git refuses to judge what lies behind a link
                found.add(path)
        if path not in found:
            asked.setdefault(inside, []).append(path)
    for inside, group in asked.items():
        view = views.get(inside) or git.View(root / inside)
        above = {path[len(inside) : cut.end()] for path in group for cut in re.finditer("/", path)} - {""}
        by_git = {inside + each for each in view.ignored({*above, *(path[len(inside) :] for path in group)})}
        found |= {path for path in group if _is_skipped(path, own, by_git - ALWAYS_WANTED)}
    return found


def _is_skipped(path: str, own: OwnRules, by_git: set[str]) -> bool:
    """As the walk in `tree.py` decides, folder by folder."""
    here = ""
    for part in re.findall(r"[^/]+/?", path):
        here += part
        verdict = own.ignores(here)
        if (here in by_git if verdict is None else verdict) and (here == path or not own.reaches_into(here)):
            return True
    return False


def warn(tree: Tree, command: Sequence[str], data: Sequence[str] = ()) -> None:
    """Of what the job is likely to miss on the hosts."""
    if tree.private:
        names = shortened(sorted(tree.private), 5)
        log.info("Not synced, as they look private: %s. To send one, put !NAME in %s.", names, OWN_FILE)
    words = {os.path.normpath(word) for text in command for word in (text, *re.split(r"""[\s='"]+""", text)) if word}
    for path in sorted(word for word in words if _is_inside(word) and os.path.exists(tree.root / word)):  # noqa: PTH110
        is_data = any(f"{path}/".startswith(f"{each}/") or each.startswith(f"{path}/") for each in data)
        if not (is_data or path in tree.private or tree.holds(path) or (tree.root / path / "pyvenv.cfg").exists()):
            log.warning("The command names %s, which is ignored and so not synced. %s", path, _remedy(path))
    links = [path for path, entry in tree.entries.items() if entry.token.startswith("link ")]
    if outside := [path for path in links if not Path(os.path.realpath(tree.root / path)).is_relative_to(tree.root)]:
        log.warning(
            "These links lead out of %s, so hosts lack their targets: %s. Send each with --data LINK.",
            tree.root,
            shortened(sorted(outside), 5),
        )


def _is_inside(path: str) -> bool:
    return not path.startswith(("/", "..")) and path != "."


def _remedy(path: str) -> str:
    return f"If the job reads it, put !{path} in {OWN_FILE}, or if it is large, add --data {path}."


def advice_on_failure(root: Path, log_tail: str) -> str:
    """Where a job has failed on a file or module that is in the project, and was not synced."""
    names = [re.sub(r"^/.*?/runs/[^/]+/work/", "", name) for name in re.findall(_MISSING_FILE, log_tail)]
    for module in re.findall(_MISSING_MODULE, log_tail):
        names += [f"{top}{module.replace('.', '/')}{end}" for top in ("", "src/") for end in (".py", "/__init__.py")]
    here = [path for path in map(os.path.normpath, names) if _is_inside(path) and os.path.exists(root / path)]  # noqa: PTH110
    found = excluded(root, [path + "/" * (root / path).is_dir() for path in here]) if here else ()
    return "\n".join(f"{path} is on this computer, but was not synced. {_remedy(path)}" for path in sorted(found))
