"""Between runs: dropping old copies, and getting the next one ready."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from . import spares
from .code import make_spare
from .files import DRAFT, locked, read_json, remove_tree
from .job import Job
from .layout import HostPaths
from .processes import detach

KEPT = 3  # runs and environments; twice as many bundles, as a run has up to two
DELAY = 1.0  # seconds for which a starting job has the disk to itself
ABANDONED = 3600  # seconds after which a draft has no writer


def _older(folder: Path, kept: int) -> list[Path]:
    entries = [path for path in folder.glob("*") if not path.name.startswith(DRAFT)]
    return sorted(entries, key=lambda path: path.stat().st_mtime, reverse=True)[kept:]


def tidy_later(job: Job) -> None:
    if detach(keep=set()):
        try:
            os.nice(19)
            with suppress(OSError):  # where Linux shares the processor among sessions first
                Path("/proc/self/autogroup").write_text("19")
            with locked(job.paths.tidy_lock):  # at once, since it is quick and the next launch may follow at once
                recycle_old_run(job.paths, job.run, base := job.spec["bundle"]["base"])
            time.sleep(DELAY * job.slowness)
            with locked(job.paths.tidy_lock):
                tidy(job.paths, job.run, job.spec["lock"], base)
        finally:
            os._exit(0)


def _unused_runs(paths: HostPaths, run: str) -> list[Path]:
    """Never one with files that are not in the bucket."""
    needed = {run, *(marker.name.rpartition(".")[0] for marker in paths.unsaved.glob("*"))}
    return [old for old in _older(paths.runs, KEPT) if old.name not in needed and not (old / "keep").exists()]


def recycle_old_run(paths: HostPaths, run: str, base: str) -> None:
    for old in _unused_runs(paths, run):
        with suppress(OSError, ValueError):  # then a spare is unpacked
            unpacked = read_json(paths.unpacked(old.name))
            if unpacked and unpacked["base"] == base and not spares.path_of(paths, base).exists():
                taken = old.rename(paths.root / (DRAFT + os.urandom(8).hex()))  # from a resumption of that run
                try:
                    spares.recycle(paths, taken / paths.work(old.name).name, unpacked)
                finally:
                    remove_tree(taken)


def tidy(paths: HostPaths, run: str, lock: str, base: str) -> None:
    recycle_old_run(paths, run, base)
    make_spare(paths, base)
    unused = _unused_runs(paths, run)
    unused += _older(paths.bundles, 2 * KEPT) + _older(paths.root / "agent", KEPT)
    for folder in (paths.root, paths.bundles):
        unused += [draft for draft in folder.glob(DRAFT + "*") if time.time() - draft.stat().st_mtime > ABANDONED]
    for path in unused:
        remove_tree(path)
    with locked(paths.store_lock):
        envs = [env for env in _older(paths.envs, KEPT) if env.name != lock]
        for env in envs:
            (env / "lock.json").unlink(missing_ok=True)
            remove_tree(env)
    if envs and not os.environ.get("LAUNCHER_LOCAL"):  # local hosts share the user's own cache
        from .uv import uv

        uv("prune its cache", "cache", "prune", "--ci", cwd=paths.root)
