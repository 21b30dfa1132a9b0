"""Pulumi's up, destroy, refresh and preview for one stack.

Pulumi reads the config from a scratch copy, so that it leaves the user's file alone and so that a teardown can use the
config of the last `up`. A lock whose process is dead is cleared.
"""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.cluster import DEFER_VARIABLE, LEASE_VARIABLE, ZONE_VARIABLE
from launcher.common.errors import UsageError
from launcher.common.naming import NAME
from launcher.common.progress import log
from launcher.common.records import Value
from launcher.pulumi.engine import end_plugins
from launcher.pulumi.errors import SCRATCH, Locked
from launcher.pulumi.events import Event, Step, messages
from launcher.pulumi.stack import PulumiStack
from launcher.pulumi.stack_file import write_yaml
from launcher.pulumi.state import State, is_machine

TEARDOWN_VARIABLE = "LAUNCHER_TEARDOWN"  # tells the stack's resources that the destroy is not a bare one
PROGRESS = "tpus: "  # starts what the program says about getting machines
# These steer the Pulumi program, so an update never inherits them from the user's shell.
_PROGRAM_VARIABLES = (ZONE_VARIABLE, LEASE_VARIABLE, DEFER_VARIABLE)
_PAST_TENSE = {
    "create": "created",
    "create-replacement": "created replacement",
    "update": "updated",
    "delete": "deleted",
    "delete-replaced": "deleted original",
    "import": "imported",
}
# Pulumi's warnings about interrupted operations, which the launcher repairs, and about where it found a plugin.
_HIDDEN_WARNINGS = ("Attempting to deploy", "using pulumi-")


class Change(Value, frozen=True, kw_only=True):
    action: str  # create, update, replace, delete or import
    type: str
    name: str
    properties: tuple[str, ...] = ()  # those that cause it
    machine: bool = False


def with_config(settings: Mapping[str, Any], ours: Mapping[str, object]) -> dict[str, Any]:
    """The settings with all of the project's own keys replaced."""
    others = {key: value for key, value in settings["config"].items() if key.rpartition(":")[0] not in ("", NAME)}
    return {**settings, "config": {**others, **ours}}


def applied_settings(stack: PulumiStack, state: State) -> dict[str, Any]:
    """The settings of the last `up`, whatever has happened to the file since."""
    try:
        settings = stack.settings()
    except UsageError:
        settings = {"config": {}}
    # Pulumi refuses a whole file for one key with a colon too many.
    settings = {**settings, "config": {key: value for key, value in settings["config"].items() if key.count(":") < 2}}
    return with_config(settings, state.applied_config) if state.applied_config else settings


type Watch = Callable[[float], None]  # gets the seconds since a TPU was asked for; it may raise to end the update


@dataclass(frozen=True)
class Updates:
    stack: PulumiStack
    settings: Mapping[str, Any]
    salt: str | None = None  # the state's encryption salt; without it Pulumi spends time on deriving a new key

    def up(self, env: Mapping[str, str], refresh: bool = False, watch: Watch | None = None) -> None:
        self._run("up", "--yes", "--skip-preview", *["--refresh"] * refresh, env=env, watch=watch)

    def destroy(self, refresh: bool = False) -> None:
        """The caller must already have stopped the stack's job and saved its files."""
        self._run("destroy", "--yes", "--skip-preview", *["--refresh"] * refresh, env={TEARDOWN_VARIABLE: "1"})

    def refresh(self) -> None:
        """Drop from the state what is gone, and the operations that an interrupted update left pending."""
        self._run("refresh", "--yes", "--skip-preview", "--clear-pending-creates")

    def preview(self) -> list[Change]:
        steps = (event.began.step for event in self._run("preview") if event.began)
        return [change for step in steps if (change := _change(step))]

    def _run(
        self, verb: str, *words: str, env: Mapping[str, str] | None = None, watch: Watch | None = None
    ) -> list[Event]:
        settings = dict(self.settings)
        if self.salt and not settings.keys() & {"encryptionsalt", "secretsprovider"}:
            settings["encryptionsalt"] = self.salt
        variables = {**dict.fromkeys(os.environ.keys() & _PROGRAM_VARIABLES, ""), **(env or {})}
        engine = self.stack.engine if verb in ("up", "preview") else self.stack.engine_without_program
        progress = (lambda _: None) if verb == "preview" else _Progress(watch)
        with tempfile.TemporaryDirectory(prefix=SCRATCH) as scratch:
            file = Path(scratch, "config.yaml")
            write_yaml(file, settings)
            argv = (verb, *words, "-s", self.stack.reference, f"--config-file={file}")
            try:
                return engine.run(*argv, env=variables, on_events=progress)
            except Locked as lock:
                if not lock.is_abandoned:
                    raise Locked(lock.output, self.stack.reference) from None
                for _, pid in lock.holders:
                    end_plugins(pid)
            log.info("Clearing the lock that a dead Pulumi process left on %s.", self.stack.name)
            engine.ask("cancel", "--yes", "-s", self.stack.reference)
            return engine.run(*argv, env=variables, on_events=progress)

    def destroy_when_unlocked(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self.destroy()
            except Locked:
                if time.monotonic() > deadline:
                    raise
                time.sleep(2)


class _Progress:
    """Logs the events of an update that a user cares about, and calls `watch` once a TPU is being created."""

    def __init__(self, watch: Watch | None) -> None:
        self.watch = watch
        self.warned: set[str] = set()
        self.tpu_asked: float | None = None

    def __call__(self, events: list[Event]) -> None:
        for warning in messages(events, "warning"):
            if warning not in self.warned and not warning.startswith(_HIDDEN_WARNINGS):
                self.warned.add(warning)
                log.warning("%s", warning)
        for message in messages(events, "info"):
            if message.startswith(PROGRESS):
                log.info("%s", message.removeprefix(PROGRESS))
        for step in (event.finished.step for event in events if event.finished):
            if step.op in _PAST_TENSE and step.type.startswith("gcp:"):
                log.info("  %s %s", _PAST_TENSE[step.op], step.label)
        for step in (event.began.step for event in events if event.began):
            if step.op.startswith("create") and step.type.endswith(":V2Vm"):
                self.tpu_asked = self.tpu_asked or time.monotonic()
        if self.watch and self.tpu_asked:
            self.watch(time.monotonic() - self.tpu_asked)


def _change(step: Step) -> Change | None:
    """None for a step that changes nothing real, such as one on a component or a provider."""
    resource = step.new or step.old
    if step.op not in ("create", "update", "replace", "delete", "import"):
        return None
    if not (resource and resource.custom) or step.type.startswith("pulumi:"):
        return None
    properties = tuple(key for key in step.keys or step.diffs or [] if key != "__provider")
    return Change(action=step.op, type=step.type, name=step.name, properties=properties, machine=is_machine(step.type))
