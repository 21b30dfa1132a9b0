"""Asking git which files belong to a project. A folder that is in no repository is shown to git as an empty one's."""

import os
import subprocess
import sys
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher.common.errors import UsageError
from launcher.common.home import cache
from launcher.host.files import write_atomically


def top_of(folder: Path) -> Path | None:
    """That of the repository, worktree or submodule that `folder` is in."""
    return next((each for each in (folder, *folder.parents) if is_top(each)), None)


def is_top(folder: Path) -> bool:
    """In a submodule or a worktree .git is a file, which in a copy of one leads nowhere."""
    if (own := folder / ".git").is_file():
        return (folder / os.fsdecode(own.read_bytes()).strip().removeprefix("gitdir: ") / "HEAD").is_file()
    return (own / "HEAD").is_file()


def _empty_repository() -> Path:
    folder = cache("git", "empty")
    if not (folder / "HEAD").exists():
        for name in ("objects", "refs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "HEAD", b"ref: refs/heads/main\n")
    return folder


def _git(folder: Path, top: Path | None, *words: str, stdin: str = "") -> list[str]:
    """Naming the repository also spares a folder that another user owns, as in a container, git's refusal."""
    place = [f"--git-dir={top / '.git' if top else _empty_repository()}", f"--work-tree={top or folder}"]
    env = {name: value for name, value in os.environ.items() if name != "GIT_INDEX_FILE"}  # as set in a git hook
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *place, *words],
            cwd=folder,
            env=env,
            input=os.fsencode(stdin),
            capture_output=True,
        )
    except FileNotFoundError as error:
        raise UsageError(f"It takes git to tell which files of {folder} are ignored. Install git.") from error
    if done.returncode > 1:
        said = done.stderr.decode(errors="replace").strip()
        raise UsageError(f"git cannot read {folder}, so its ignored files are unknown. Mend that first.\n{said}")
    return os.fsdecode(done.stdout).split("\0")


def _spelling(path: str) -> str:
    """On macOS, git's index may spell a file's accents and capitals in another way than the disk does."""
    return unicodedata.normalize("NFC", path).casefold() if sys.platform == "darwin" else path


class View:
    """One folder as git sees it. Paths count from that folder, and a folder's ends in a slash."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.top = folder, top_of(folder)
        listed = self._listed()
        if self.top and not listed:  # the repository ignores the whole folder, and the user has asked for it
            self.top = None
            listed = self._listed()
        self.paths = set(map(_spelling, listed))
        for path in list(self.paths):
            while (path := path[: path.rfind("/", 0, -1) + 1]) and path not in self.paths:
                self.paths.add(path)

    def _listed(self) -> list[str]:
        return _git(self.folder, self.top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")[:-1]

    def has(self, path: str) -> bool:
        """Whether it is tracked or not ignored, or holds something that is. A submodule is listed like a file."""
        return (path := _spelling(path)) in self.paths or path.removesuffix("/") in self.paths

    def ignored(self, paths: Iterable[str]) -> set[str]:
        """Those that git would leave out, whether or not they exist."""
        asked = "".join(f"./{path}\0" for path in paths if not self.has(path))
        found = _git(self.folder, self.top, "check-ignore", "--no-index", "-z", "--stdin", stdin=asked)[:-1]
        return {path.removeprefix("./") for path in found}


def described(folder: Path) -> str:
    """The last tag, the commits since and the hash, as v1.2-3-gabc1234. Only the hash with no tag; else nothing."""
    with suppress(UsageError):
        if top := top_of(folder):
            return _git(folder, top, "describe", "--tags", "--long", "--always", "--match=*[0-9]*")[0].strip()
    return ""
