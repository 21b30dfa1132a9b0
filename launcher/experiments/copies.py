"""Temporary copies of a stack."""

from collections.abc import Mapping
from typing import Any

from launcher.common.errors import UsageError, bookkeeping
from launcher.machines.stray_keys import refuse_stray_keys
from launcher.pulumi.stack import PulumiStack
from launcher.stacks.config import compute_config, with_changes

IDLE_MINUTES = 10.0  # the longest that a copy may idle, so that it does not outlive a killed launcher


def settings_for(stack: PulumiStack, settings: dict[str, Any], changes: Mapping[str, str | None]) -> dict[str, Any]:
    """The settings of a copy, checked. None in `changes` removes a key."""
    refuse_stray_keys(settings)
    if existing := compute_config(stack, settings).existing:
        raise UsageError(f"Copies of {stack.name} would all use {existing}. Add --in-place to take turns on it.")
    idle = min(compute_config(stack, settings).idle_minutes or IDLE_MINUTES, IDLE_MINUTES)
    changed = with_changes(settings, {"idleMinutes": f"{idle:g}", **changes})
    compute_config(stack, changed)
    return changed


def forget(copy: PulumiStack) -> None:
    """Remove a copy that has been destroyed from Pulumi's list of stacks."""
    with bookkeeping(f"remove the stack {copy.name} from Pulumi's state"):
        copy.remove()
