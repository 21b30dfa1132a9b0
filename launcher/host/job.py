"""One attempt of a run, on one host: its command, its environment and its folders."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

from . import peers, shell
from .backups import Backups
from .files import read_json
from .layout import CACHE_KEY, HostPaths, RunKeys, import_roots
from .machine import TPU_LOGS
from .opening import open_bucket
from .secrets import as_variables, fetch
from .text import unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def env_variables(paths: HostPaths, lock: str, platform: str) -> dict[str, str]:
    """This login's variables, with the lock's environment active."""
    env = dict(os.environ)
    env["VIRTUAL_ENV"] = str(paths.envs / lock)
    env["PATH"] = os.pathsep.join([str(paths.envs / lock / "bin"), env["PATH"], str(paths.root / "uv/bin")])
    env["UV_NO_PROJECT"] = "1"  # so that `uv run` takes this environment, and makes no second one
    env["PYTHONUNBUFFERED"] = "1"
    env["PYTHONFAULTHANDLER"] = "1"  # SIGABRT then prints every thread's stack
    # Programs compiled from different paths deadlock in their first CPU collective, and local hosts' homes differ.
    env["JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX"] = f"^{re.escape(str(paths.root.parent))}/"
    if platform == "tpu":
        env.setdefault("JAX_PLATFORMS", "tpu,cpu")  # makes a fall-back to the CPU an error
        if Path(TPU_LOGS).exists() and not os.access(TPU_LOGS, os.W_OK):  # another user of the machine made it
            env.setdefault("TPU_LOG_DIR", str(paths.root / "tpu_logs"))
    return env


def checkpoint_variables(store: str, key: str, mounted: bool, create: bool = True) -> dict[str, str]:
    """Where the checkpoint folder at `key` is. If it is to be a real folder, this mounts the bucket, or raises."""
    url = folder = f"{store}/{key}".rstrip("/")
    if mounted and store.startswith("gs://"):
        from . import mount

        mount.mount(store)
        folder = str(mount.folder_of(store) / key)
    if create and not folder.startswith("gs://"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    return {"LAUNCHER_CHECKPOINT_DIR": folder, "LAUNCHER_CHECKPOINT_URL": url}


class Job:
    """`launch` is what the launcher sends, less empty values; the run's spec is read from the bucket."""

    def __init__(self, launch: dict[str, Any]) -> None:
        self.launch = launch
        self.run: str = launch["run"]
        self.attempt: int = launch["attempt"]
        self.index: int = launch["index"]
        self.bucket, self.keys, self.paths = open_bucket(launch["store"]), RunKeys(self.run), HostPaths()
        self.spec: dict[str, Any] = self.bucket.read_json(self.keys.event(launch["opened"]))["spec"]
        self.spec.update({name: launch[name] for name in ("lock", "secrets") if name in launch})
        self.work, self.outputs = self.paths.work(self.run), self.paths.outputs(self.run)
        self.folder = self.paths.attempt(self.run, self.attempt)
        self.site = self.work.with_name("site")
        self.remote = self.bucket.url.startswith("gs://")
        # Local hosts share one computer, so those of a large pod do their periodic work less often.
        self.slowness = 1 if self.remote else min(max(1, launch["count"] / 16), 8)
        self.secrets: dict[str, bytes] = {}
        self.synced_list = self.folder / "synced.json"  # what the working folder held before the job touched it
        self.backups = Backups(self.bucket, self.keys, self.attempt)
        self.checkpoints: dict[str, str] = {}  # the variables that name the checkpoint folder
        self.remarks: list[str] = []  # for the start of the log

    @property
    def bucket_folder(self) -> str:
        """Where the bucket shows in this host's file system, if it does."""
        from .mount import folder_of

        return os.path.realpath(folder_of(self.bucket.url) if self.remote else self.bucket.url)

    def open_checkpoints(self, create: bool = True) -> None:
        is_mounted = self.launch.get("mount", False)
        self.checkpoints = checkpoint_variables(self.bucket.url, self.keys.checkpoints, is_mounted, create)

    def dead_mount(self) -> Path | None:
        """The mount of its checkpoints or its data, if the gcsfuse behind that has died."""
        from . import mount

        urls = [each.partition("=")[2] for each in self.spec.get("data", ())]
        folders = [mount.folder_for_reading(url.split("/")[2]) for url in urls if url.startswith("gs://")]
        if self.remote and self.launch.get("mount"):
            folders.append(mount.folder_of(self.bucket.url))
        return next(filter(mount.is_dead, folders), None)

    def fetch_secrets(self) -> None:
        for name, version in self.spec["secrets"].items():
            self.secrets[name] = fetch(self.spec["cluster"]["vault"], name, version)[1]

    def argv(self) -> list[str]:
        resume, added = self.launch.get("resume"), []
        if resume and self.spec["resume_arg"]:
            roots = {
                "checkpoints": self.checkpoints["LAUNCHER_CHECKPOINT_DIR"],
                "work": self.work,
                "outputs": self.outputs,
            }
            path = f"{roots[resume['root']]}/{unpack(resume['name'])}".rstrip("/")
            words = shlex.split(self.spec["resume_arg"])
            added = [word.replace("{step}", str(resume["step"])).replace("{path}", path) for word in words]
        return shell.argv(shell.with_resume([unpack(word) for word in self.spec["command"]], added))

    def environment(self) -> dict[str, str]:
        launch, given = self.launch, {name: unpack(value) for name, value in self.spec["env"].items()}
        place = launch["coordinator"], launch["port"], launch["count"], self.index
        env = env_variables(self.paths, self.spec["lock"], launch["platform"])
        env.update(peers.for_torch(*place), WANDB_RUN_ID=self.spec["id"], WANDB_RESUME="allow")
        env.update(given)
        roots = [folder for folder in import_roots(self.work, self.site) if folder.is_dir()]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [given.get("PYTHONPATH"), *map(str, roots)]))
        if self.site.is_dir():
            env["PATH"] = os.pathsep.join([str(self.site / "bin"), env["PATH"]])
            env["LAUNCHER_SITE"] = str(self.site)
        env.update(
            peers.for_launcher(*place) | peers.for_slices(launch.get("slices"), launch["count"], self.index),
            PWD=str(self.work),
            LAUNCHER_RUN=self.run,
            LAUNCHER_ATTEMPT=str(self.attempt),
            LAUNCHER_OUTPUT_DIR=str(self.outputs),
            LAUNCHER_CACHE_DIR=self.bucket.locate(CACHE_KEY),
            **self.checkpoints,
        )
        if "resume_step" in launch:
            env["LAUNCHER_RESUME_STEP"] = str(launch["resume_step"])
        env.update(as_variables(self.secrets))
        return env


def stored_job(run: str, attempt: int) -> Job | None:
    """An attempt that started on this host, while its folder is still here."""
    launch = read_json(HostPaths().attempt(run, attempt) / "order.json")
    return Job(launch) if launch else None
