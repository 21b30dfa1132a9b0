"""A snapshot of the files to sync, with a digest of each."""

import hashlib
import heapq
import os
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from launcher.common import units
from launcher.common.errors import UsageError
from launcher.common.home import cache, home
from launcher.host import patterns
from launcher.host.files import write_atomically
from launcher.project import git, ignore

MOST_FILES = 100_000
CACHE_AFTER = 2e9  # nanoseconds. A younger file's digest is not cached: it could change and keep its timestamp.


class Entry(NamedTuple):
    source: str  # on this computer
    size: int
    token: str  # "file MODE DIGEST", "link TARGET" or "folder": equal tokens mean equal entries


@dataclass
class Tree:
    root: Path
    entries: dict[str, Entry] = field(default_factory=dict)  # by path; only an empty folder is listed, with a slash
    private: list[str] = field(default_factory=list)  # files that look like secrets, and so are not synced

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries.values())

    def holds(self, path: str) -> bool:
        """Whether hosts get this file or folder, or a link that it lies behind."""
        return any(f"{path}/".startswith(f"{each}/") or each.startswith(f"{path}/") for each in self.entries)


def file_token(mode: int, digest: str) -> str:
    return f"file {mode & 0o777:o} {digest}"


def cache_file(kind: str, *identity: object) -> Path:
    return cache(kind, hashlib.sha256(repr(identity).encode()).hexdigest()[:24])


def scan(root: Path, most_bytes: float, inherit_rules: bool = True, without: Collection[str] = ()) -> Tree:
    """`inherit_rules` lets a repository that holds `root` have its say. The paths in `without` are left out."""
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder. Give the project's folder to --sync.")
    walk = _Walk(root.resolve(), without)
    is_below_top = inherit_rules and git.top_of(walk.tree.root) not in (None, walk.tree.root)
    walk.visit(str(walk.tree.root), "", git.View(walk.tree.root) if is_below_top else None, 0, False)
    total = sum(status.st_size for _, status in walk.files.values())
    if total > most_bytes:
        raise walk.too_large(f"{units.size(total)}, and the limit is {units.size(most_bytes)} (--max-sync-mb)")
    walk.digest_files()
    return walk.tree


class _Walk:
    def __init__(self, root: Path, without: Collection[str]) -> None:
        self.without = without
        self.tree, self.own, self.launcher_home = Tree(root), ignore.OwnRules(root), str(home())
        self.files: dict[str, tuple[str, os.stat_result]] = {}

    def visit(self, folder: str, prefix: str, view: git.View | None, strip: int, excluded: bool) -> None:
        """`view` is git's of the folder `prefix[:strip]`. In an `excluded` one, only .tpusignore brings files back."""
        with os.scandir(folder) as listing:
            children = {child.name: child for child in listing}
        if "pyvenv.cfg" in children and prefix and not self.own.names(prefix):
            return
        if ".gitignore" in children:
            ignore.check_for_git(Path(folder, ".gitignore"))
        is_top = ".git" in children and git.is_top(Path(folder))
        if not excluded and (is_top or (view is None and ".gitignore" in children)):
            view, strip = git.View(Path(folder)), len(prefix)
        if prefix and not (children or excluded):
            self.tree.entries[prefix] = Entry(folder, 0, "folder")
        for name, child in children.items():
            is_folder = child.is_dir(follow_symlinks=False)
            path = prefix + name + "/" * is_folder
            if name in ignore.NEVER_USEFUL or child.path == self.launcher_home or prefix + name in self.without:
                continue
            skipped = self.own.ignores(path)
            if skipped is None:
                is_listed = view is None or view.has(path[strip:]) or path in ignore.ALWAYS_WANTED
                skipped = excluded or not (is_listed or (is_folder and _has_no_files(child.path)))
            if patterns.has_private_name(name) and not self.own.names(path):
                if not skipped and name != ".git":
                    self.tree.private.append(path)
                skipped = True
                if is_folder:
                    continue
            if is_folder:
                if not skipped or self.own.reaches_into(path):
                    self.visit(child.path, path, view, strip, skipped)
            elif not skipped:
                self._take(child, path)

    def _take(self, child: os.DirEntry[str], path: str) -> None:
        status = child.stat(follow_symlinks=False)
        if stat.S_ISLNK(status.st_mode):
            target = Path(child.path).readlink()
            if target.is_absolute() and target.is_relative_to(self.tree.root):
                target = target.relative_to(Path(child.path).parent, walk_up=True)
            self.tree.entries[path] = Entry(child.path, 0, f"link {target}")
        elif stat.S_ISREG(status.st_mode):
            self.files[path] = (child.path, status)
        if len(self.files) + len(self.tree.entries) > MOST_FILES:
            raise self.too_large(f"more than {MOST_FILES:,} files, which is the limit")

    def too_large(self, how: str) -> UsageError:
        largest = heapq.nlargest(5, ((status.st_size, path) for path, (_, status) in self.files.items()))
        return UsageError(
            f"{self.tree.root} holds {how}. Its largest files:\n"
            + "".join(f"  {units.size(size):>9}  {path}\n" for size, path in largest)
            + f"Send data with --data PATH, and list what the job does not need in {ignore.OWN_FILE}."
        )

    def digest_files(self) -> None:
        """Only files whose size, times or inode changed since the last scan are read."""
        path, known = cache_file("digests", self.tree.root), {}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            known = msgspec.json.decode(path.read_bytes(), type=dict[str, tuple[str, bool]])
        kept, settled = {}, time.time_ns() - CACHE_AFTER
        for name, (source, status) in self.files.items():
            stamp = f"{name!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
            digest, is_key = found = known.get(stamp) or _read(source)
            if status.st_ctime_ns < settled:
                kept[stamp] = found
            if is_key and not self.own.names(name):
                self.tree.private.append(name)
            else:
                self.tree.entries[name] = Entry(source, status.st_size, file_token(status.st_mode, digest))
        if kept != known:
            write_atomically(path, msgspec.json.encode(kept))


def _has_no_files(folder: str) -> bool:
    """git lists no such folder, and yet a job may count on it."""
    return not any(files for _, _, files in Path(folder).walk())


def _read(source: str) -> tuple[str, bool]:
    with open(source, "rb") as file:  # noqa: PTH123 - a Path for each of thousands of files is slow
        head = file.read(patterns.LARGEST_KEY)
        digest = hashlib.sha256(head)
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()[:32], patterns.holds_private_key(source, head)
