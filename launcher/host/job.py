"""One attempt of a run, on one host: its command, its environment and its folders."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

from . import code, packages, peers
from .bucket import open_bucket
from .files import read_json, write_json
from .layout import CACHE_KEY, HostPaths, RunKeys
from .text import unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def env_variables(paths: HostPaths, lock: str, platform: str) -> dict[str, str]:
    """This login's variables, with the lock's environment active."""
    env = dict(os.environ)
    env["VIRTUAL_ENV"] = str(paths.envs / lock)
    env["PATH"] = os.pathsep.join([str(paths.envs / lock / "bin"), env["PATH"], str(paths.root / "uv/bin")])
    env["PYTHONUNBUFFERED"] = "1"
    env["PYTHONFAULTHANDLER"] = "1"  # SIGABRT then prints every thread's stack
    # Programs compiled from different paths deadlock in their first CPU collective, and local hosts' homes differ.
    env["JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX"] = f"^{re.escape(str(paths.root.parent))}/"
    if platform == "tpu":
        env.setdefault("JAX_PLATFORMS", "tpu,cpu")  # makes a fall-back to the CPU an error
    return env


class Job:
    """`order` is what the launcher sends, less empty values; the run's spec is read from the bucket."""

    def __init__(self, order: dict[str, Any]) -> None:
        self.order = order
        self.run: str = order["run"]
        self.attempt: int = order["attempt"]
        self.index: int = order["index"]
        self.bucket, self.keys, self.paths = open_bucket(order["store"]), RunKeys(self.run), HostPaths()
        self.spec: dict[str, Any] = self.bucket.read_json(self.keys.event(order["opened"]))["spec"]
        self.work, self.outputs = self.paths.work(self.run), self.paths.outputs(self.run)
        self.folder = self.paths.attempt(self.run, self.attempt)
        self.site = self.work.with_name("site")
        self.remote = self.bucket.url.startswith("gs://")
        # Local hosts share one computer, so those of a large pod do their periodic work less often.
        self.slowness = 1 if self.remote else min(max(1, order["count"] / 16), 8)
        self.secrets: dict[str, bytes] = {}

    def prepare(self) -> None:
        """Do all that can fail before the job starts."""
        self.fetch_secrets()
        packages.install(self.bucket, self.paths, self.spec["lock"])
        write_json(self.paths.resolved / self.spec["packages"]["key"], self.spec["lock"])
        if self.attempt > 1:
            from .artifacts import rescue, restore_outputs

            rescue(self)
            restore_outputs(self)
        self._make_work_folder()
        self.outputs.mkdir(exist_ok=True)
        code.remove_tree(self.folder)
        self.folder.mkdir()
        if not self.remote:
            Path(self.bucket.locate(self.keys.checkpoints)).mkdir(parents=True, exist_ok=True)

    def _make_work_folder(self) -> None:
        """Fresh code, with the files that earlier attempts added to this host's copy."""
        earlier = self.work.with_name("earlier")
        if self.work.exists() and not earlier.exists():
            self.work.rename(earlier)
        code.unpack(self.bucket, self.paths, self.spec["bundle"], self.work)
        if earlier.exists():
            from .artifacts import new_files

            for name in new_files(earlier):
                if not os.path.lexists(self.work / name):
                    (self.work / name).parent.mkdir(parents=True, exist_ok=True)
                    (earlier / name).rename(self.work / name)
            code.remove_tree(earlier)
        packages.install_local(self.paths.envs / self.spec["lock"], self.work, self.site)

    def fetch_secrets(self) -> None:
        if self.spec["secrets"]:
            from .vault import fetch

            for name, version in self.spec["secrets"].items():
                self.secrets[name] = fetch(self.spec["cluster"]["vault"], name, version)[1]

    def argv(self) -> list[str]:
        words, step = [unpack(word) for word in self.spec["command"]], self.order.get("resume_step")
        resume = self.spec["resume_arg"] if step is not None else None
        more = [word.replace("{step}", str(step)) for word in shlex.split(resume or "")]
        if len(words) > 1:
            return words + more
        return ["bash", "-c", " ".join([words[0].rstrip(), *map(shlex.quote, more)]) if more else words[0]]

    def environment(self) -> dict[str, str]:
        order, given = self.order, {name: unpack(value) for name, value in self.spec["env"].items()}
        place = order["coordinator"], order["port"], order["count"], self.index
        env = env_variables(self.paths, self.spec["lock"], order["platform"])
        env.update(peers.for_torch(*place), WANDB_RUN_ID=self.spec["id"], WANDB_RESUME="allow")
        env.update(given)
        roots = [folder for folder in (self.work, self.work / "src", self.site) if folder.is_dir()]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [given.get("PYTHONPATH"), *map(str, roots)]))
        if self.site.is_dir():
            env["PATH"] = os.pathsep.join([str(self.site / "bin"), env["PATH"]])
        env.update(
            peers.for_launcher(*place),
            PWD=str(self.work),
            LAUNCHER_RUN=self.run,
            LAUNCHER_ATTEMPT=str(self.attempt),
            LAUNCHER_CHECKPOINT_DIR=self.bucket.locate(self.keys.checkpoints),
            LAUNCHER_OUTPUT_DIR=str(self.outputs),
            LAUNCHER_CACHE_DIR=self.bucket.locate(CACHE_KEY),
        )
        if "resume_step" in order:
            env["LAUNCHER_RESUME_STEP"] = str(order["resume_step"])
        env.update({name.replace("-", "_"): os.fsdecode(value) for name, value in self.secrets.items()})
        return env


def stored_job(run: str, attempt: int) -> Job | None:
    """An attempt that started on this host, while its folder is still here."""
    order = read_json(HostPaths().attempt(run, attempt) / "order.json")
    return Job(order) if order else None
