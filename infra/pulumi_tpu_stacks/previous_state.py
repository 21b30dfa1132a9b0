"""What Pulumi's state holds before this update: this stack's resources, and the base stack's output."""

import re
import time
from typing import Any

import msgspec
import pulumi
from pulumi.runtime.sync_await import _sync_await

from launcher.base_output import Base
from launcher.common.errors import StackNotUp, UsageError
from launcher.common.naming import NAME
from launcher.common.records import decode

type Outputs = dict[str, Any]

READ_TRIES = 10
_PATHS = {
    "V2Vm": "projects/{project}/locations/{zone}/nodes/{name}",
    "Instance": "projects/{project}/zones/{zone}/instances/{name}",
    "Disk": "projects/{project}/zones/{zone}/disks/{name}",
}
_OLD_NAMES = re.compile(r"lease|tpu|host-\d+|bucket|network|worker|limits|preview|secret-.+")


def _qualified(stack: str) -> str:
    return stack if "/" in stack else f"{pulumi.get_organization()}/{pulumi.get_project()}/{stack}"


def _read(function: str, **arguments: str) -> Outputs:
    """The engine saves the state while the program runs, and a read of a state in a folder can meet such a save."""
    for tries_left in reversed(range(READ_TRIES)):
        try:
            return (pulumi.runtime.invoke(f"pulumi:pulumi:{function}", arguments).value or {}).get("outputs") or {}
        except Exception as error:  # the SDK raises nothing narrower
            if not tries_left or "failed to load checkpoint" not in str(error):
                raise
        time.sleep(0.1)
    raise AssertionError("the last try returns or raises")


def _was_ever_saved(stack: str) -> bool:
    """The engine crashes when it is asked for the resources of a stack that has no checkpoint yet."""
    if pulumi.runtime.is_dry_run():
        return bool(_read("readStackOutputs", name=stack))
    if root := pulumi.runtime.get_root_resource():
        _sync_await(root.urn.future())  # an update saves one as it registers the stack itself
    return True


class PreviousState:
    def __init__(self) -> None:
        stack = _qualified(pulumi.get_stack())
        self.resources: dict[str, Any] = {}
        if _was_ever_saved(stack):
            self.resources = _read("readStackResourceOutputs", stackName=stack)

    def of_type(self, kind: str) -> dict[str, Outputs]:
        """The outputs of our resources whose type ends in `kind`, by their name in the program."""
        found = {}
        for urn, entry in self.resources.items():
            *_, types, name = urn.split("::", 3)
            if entry["type"].endswith(f":{kind}") and _is_ours(types, name):
                found[name] = entry.get("outputs") or {}
        return found

    def get(self, kind: str, name: str) -> Outputs:
        return self.of_type(kind).get(name, {})

    def paths(self) -> set[str]:
        """Google's paths of the plain machines and their disks."""
        return {path_of(kind, outputs) for kind in _PATHS for outputs in self.of_type(kind).values()}


def _is_ours(types: str, name: str) -> bool:
    """A user's program may have resources of the same types. Ours are in a component, or predate the components."""
    return f"{NAME}:index:" in types or (
        "$" not in types and pulumi.get_project() == NAME and bool(_OLD_NAMES.fullmatch(name))
    )


def path_of(kind: str, outputs: Outputs) -> str:
    return _PATHS[kind].format(**outputs | {"name": outputs.get("name", "").rpartition("/")[2]})


def base_of(stack: str) -> Base:
    """What a StackReference reads. That resource could not turn a missing stack into advice."""
    try:
        outputs = _read("readStackOutputs", name=_qualified(stack))
    except Exception as error:  # the SDK raises nothing narrower
        if "unknown stack" not in str(error):
            raise UsageError(f"Could not read the base stack {stack}: {error}") from error
        outputs = {}
    if "cluster" in outputs:
        raise UsageError(f"Config key base: {stack} has machines, so it is not a base stack. Did you mean base?")
    if not outputs.get("base"):
        raise StackNotUp(f"The base stack {stack} is not up. Create it first, with: pulumi up -s {stack}")
    whole = {**outputs["base"], "format": int(outputs["base"]["format"])}  # the engine has only floats
    return decode(msgspec.json.encode(whole), Base, f"The output of stack {stack}")
