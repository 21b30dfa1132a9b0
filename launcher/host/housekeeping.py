"""Between runs: dropping old copies, and getting the next one ready."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import spares
from .code import make_spare
from .files import DRAFT, locked, read_json, remove_tree, try_lock
from .job import Job
from .layout import HostPaths
from .processes import detach

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KEPT = 3  # runs and environments; twice as many bundles, as a run has up to two
DELAY = 1.0  # seconds for which a starting job has the disk to itself
ABANDONED = 3600  # seconds after which a draft has no writer


def _older(folder: Path, kept: int) -> list[Path]:
    times = {}
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):  # a launch and an earlier run's housekeeping can meet
            if not path.name.startswith(DRAFT):
                times[path] = path.stat().st_mtime
    return sorted(times, key=times.__getitem__, reverse=True)[kept:]


def tidy_later(job: Job) -> None:
    if detach(keep=set()):
        try:
            os.nice(19)
            with suppress(OSError):  # where Linux shares the processor among sessions first
                Path("/proc/self/autogroup").write_text("19")
            time.sleep(DELAY * job.slowness)
            tidy(job.paths, job.run, job.spec["lock"], job.spec["bundle"]["base"])
        finally:
            os._exit(0)


def _unused_runs(paths: HostPaths, run: str) -> list[Path]:
    """Never one with files that are not in the bucket."""
    needed = {run, *(marker.name.rpartition(".")[0] for marker in paths.unsaved.glob("*"))}
    return [old for old in _older(paths.runs, KEPT) if old.name not in needed and not (old / "keep").exists()]


def _take(paths: HostPaths, run: str, old: Path) -> Path:
    """Move an old run's folder among the leftovers of `run`, so that only one process recycles or removes it."""
    paths.leftovers(run).mkdir(exist_ok=True)
    return old.rename(paths.leftovers(run) / os.urandom(8).hex())


def recycle_old_run(paths: HostPaths, run: str, base: str, folder: Path) -> dict[str, Any] | None:
    for old in _unused_runs(paths, run):
        with suppress(OSError, ValueError):  # then the base is unpacked
            if (copy := read_json(paths.unpacked(old.name))) and copy["base"] == base:
                return spares.recycle(_take(paths, run, old) / paths.work(old.name).name, copy, folder)
    return None


def tidy(paths: HostPaths, run: str, lock: str, base: str) -> None:
    if try_lock(paths.root / "tidy.lock") is None:
        return
    make_spare(paths, base, partial(recycle_old_run, paths, run))
    for old in _unused_runs(paths, run):
        with suppress(FileNotFoundError):
            _take(paths, run, old)
    unused = [paths.leftovers(run)]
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
