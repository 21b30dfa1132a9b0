"""Where a hands-on command runs, and with which packages, variables and secrets."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from .errors import HostError
from .files import draft_of, locked, read_json, write_json
from .layout import CACHE_KEY, HostPaths, import_roots, scratch_key

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RUN_VARIABLES = {"LAUNCHER_RUN", "LAUNCHER_ATTEMPT", "LAUNCHER_RESUME_STEP", "WANDB_RUN_ID", "WANDB_RESUME"}
RUN_VARIABLES |= {"LAUNCHER_CHECKPOINT_DIR", "LAUNCHER_CHECKPOINT_URL"}
variables: dict[str, str] = {}  # the environment that `enter` has made for the command
secrets: list[bytes] = []


def find(choice: str | None) -> dict[str, Any]:
    """`choice` is run, synced or home. By default it is whichever got its code last."""
    paths, current = HostPaths(), read_json(HostPaths().current)
    folders = {"home": (0.0, paths.root.parent)}
    if current and paths.work(current["run"]).is_dir():
        folders["run"] = paths.current.stat().st_mtime, paths.work(current["run"])
    if paths.sync_record.exists() and paths.synced.is_dir():
        folders["synced"] = paths.sync_record.stat().st_mtime, paths.synced
    kind = choice or max(folders, key=folders.__getitem__)
    if kind not in folders:
        raise HostError("it has had no run" if kind == "run" else "nothing has been synced to it. Run: tpus sync")
    if kind == "synced" and read_json(paths.sync_record) is None:
        raise HostError("the latest sync is unfinished, so old and new code are mixed. Finish it with: tpus sync")
    at, folder = folders[kind]
    run = current["run"] if "run" in folders and kind != "home" else None
    shown = str(Path("~", folder.relative_to(paths.root.parent)))
    latest = (read_json(paths.last_setup) or {}).get("lock")
    found = {"kind": kind, "folder": str(folder), "shown": shown, "run": run, "age": at and time.time() - at}
    return {**found, "packages": latest, "newer_packages": False}


def enter(
    choice: str | None, platform: str, store: str, lease: str, mount: bool, host: int, port: bool
) -> dict[str, Any]:
    """Go to the folder and get the environment ready, so that little can fail once the command is to start."""
    from . import machine
    from .job import Job, checkpoint_variables, env_variables

    paths, found = HostPaths(), find(choice)
    lock = found["packages"]
    if found["run"]:
        try:
            job = Job(read_json(paths.current))
            job.fetch_secrets()
        except (HostError, OSError, TypeError) as error:
            why = "its record is gone" if isinstance(error, TypeError) else error
            raise HostError(f"to do without the environment of run {found['run']}, add --in home: {why}") from error
        with suppress(HostError):  # a mount that fails must not keep the user from looking into it
            job.open_checkpoints()
        secrets[:] = job.secrets.values()
        if found["kind"] == "synced":
            job.work, job.site, job.spec["lock"] = paths.synced, _own_packages(paths, lock, job.secrets), lock
        env, lock = job.environment(), job.spec["lock"]
    else:
        env = env_variables(paths, lock, platform) if lock else {**os.environ, "PYTHONUNBUFFERED": "1"}
        if found["kind"] == "synced":
            site = _own_packages(paths, lock, {})
            env["LAUNCHER_SITE"] = str(site)
            env["PYTHONPATH"] = os.pathsep.join(map(str, import_roots(paths.synced, site)))
            env["PATH"] = os.pathsep.join([str(site / "bin"), env["PATH"]])
    if found["kind"] != "run":  # other code must not write into a run's checkpoints, outputs or charts
        env = {name: value for name, value in env.items() if name not in RUN_VARIABLES}
        with suppress(HostError):
            env.update(checkpoint_variables(store, scratch_key(lease), mount))
        env["LAUNCHER_OUTPUT_DIR"] = str(paths.scratch_outputs)
        env["LAUNCHER_CACHE_DIR"] = f"{store}/{CACHE_KEY}"
        _make_scratch_outputs(paths.scratch_outputs, env.get("LAUNCHER_CHECKPOINT_DIR", ""), host)
    machine.prepare_accelerator(platform)
    os.chdir(found["folder"])
    variables.clear()
    variables.update(env, PWD=found["folder"])
    return {**found, "newer_packages": lock != found["packages"], "port": machine.free_port() if port else 0}


def _make_scratch_outputs(outputs: Path, checkpoints: str, host: int) -> None:
    """Where the checkpoint folder is a real one, it is a link to a folder beside that, so it outlasts the machines."""
    if checkpoints.startswith("/") and (outputs.is_symlink() or not outputs.exists()):
        target = Path(checkpoints).with_name("outputs") / f"host-{host}"
        target.mkdir(parents=True, exist_ok=True)
        with draft_of(outputs) as draft:
            draft.symlink_to(target)
            draft.replace(outputs)
    elif not outputs.is_symlink():
        outputs.mkdir(exist_ok=True)


def _own_packages(paths: HostPaths, lock: str | None, values: dict[str, bytes]) -> Path:
    """The folder with the packages that lie in the synced project, built again after each change."""
    from .packages import install_local

    site, stamp = paths.root / "synced-site", paths.root / "synced-site.json"
    wanted = [lock, read_json(paths.sync_record)]
    with locked(paths.sync_lock):
        if lock and read_json(stamp) != wanted:
            stamp.unlink(missing_ok=True)
            install_local(paths.envs / lock, paths.synced, site, values)
            write_json(stamp, wanted)
    return site


def debugger(target: str | None, version: str) -> dict[str, Any]:
    """debugpy, kept apart from the locked packages; a port for it; and the file that the program `target` is.

    A host that is not debugged is given no `version`.
    """
    import shutil

    from .machine import free_port
    from .uv import uv

    if target and not Path(target).exists():
        if not (program := shutil.which(target, path=variables["PATH"])):
            raise HostError(f"{target} is not in {Path.cwd()}. If it is new, send it with: tpus sync")
        target = program
    if target and Path(target).is_file() and not target.endswith(".py"):
        with Path(target).open("rb") as file:
            head = file.read(1024)
        if head.startswith(b"\x7fELF") or (head.startswith(b"#!") and b"python" not in b"".join(head.split(b"\n")[:2])):
            raise HostError(f"{target} is not a Python program. Give the Python command that it runs.")
    paths, python = HostPaths(), shutil.which(interpreter(), path=variables["PATH"]) or "python3"
    folder = paths.root / "debugpy" / f"{version}-{Path(python).resolve().name}"
    with locked(paths.root / "debugpy.lock"), draft_of(folder) as draft:
        if version and not folder.exists():
            wanted = ["--python", python, "--target", str(draft), f"debugpy=={version}"]
            try:
                uv("install debugpy", "pip", "install", *wanted, cwd=paths.root)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return {"python": python, "debugpy": str(folder), "port": free_port(), "target": target}


def interpreter() -> str:
    return "python" if "VIRTUAL_ENV" in variables else "python3"
