"""The names and labels by which cloud resources are known to be ours."""

import re

from launcher.common.errors import UsageError

LOGIN = "tpus"
OWNER_LABEL = "tpu-stacks-owner"
STACK_LABEL = "tpu-stacks-stack"
LEASE_LABEL = "tpu-stacks-lease"
ACCELERATOR_LABEL = "tpu-stacks-accelerator"
RUN_SECONDS_LABEL = "tpu-stacks-run-seconds"  # for how long a flex-start machine was asked for
WORKER_TAG = "tpu-stacks-worker"  # the network tag that the firewall's rules name
SECRET_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,254}"  # both a variable's name and an id in Secret Manager

# GCP allows 63 characters. The rest is for the prefix, the owner and a host's number.
LONGEST_STACK = 40


def slug(stack: str) -> str:
    """The stack's name as GCP's names and labels can hold it."""
    return re.sub(r"[^a-z0-9]+", "-", stack.lower()).strip("-") or "stack"


def check_stack_name(stack: str) -> None:
    if len(slug(stack)) > LONGEST_STACK:
        raise UsageError(
            f"The stack name {stack} is too long for GCP's names: it may have {LONGEST_STACK} characters. "
            f"Shorten it, for example with: pulumi stack rename -s {stack} {stack[:LONGEST_STACK]}"
        )


def machine_name(stack: str, owner: str) -> str:
    """A TPU node's or queued request's name, and the prefix of GPU VMs' names."""
    return f"tpus-{slug(stack)}-{owner}"


def short_machine_name(stack: str, owner: str) -> str:
    """Leaves room for an accelerator's name, and for the numbers of a slice and a host."""
    return machine_name(slug(stack)[:20], owner)


def vm_name(prefix: str, index: int) -> str:
    return f"{prefix}-{index}"


def labels(stack: str, owner: str) -> dict[str, str]:
    return {OWNER_LABEL: owner, STACK_LABEL: slug(stack)}


NAME = "tpu-stacks"  # of the Pulumi project


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name) or "orbax-checkpoint-tmp" in name:
        raise UsageError(f"{name!r} cannot name a run. Use up to 63 letters, digits, dots, dashes and underscores.")
    return name
