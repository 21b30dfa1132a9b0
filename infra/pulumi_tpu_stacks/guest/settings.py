"""The metadata by which a stack tells its hosts what to do."""

from __future__ import annotations

from typing import TypedDict

from launcher.host.layout import BOOT_SETTINGS

BOOT = BOOT_SETTINGS  # JSON; read at boot
IDLE = "tpu-stacks-idle"  # JSON; read again and again, so a change takes effect on running hosts
UNUSED_DISK = "tpu-stacks-disk-unused"  # "yes" if the data disk had never been attached or filled
RACE = "tpu-stacks-race"  # JSON; read at boot, by machines that waited in line
HOST = "agent-worker-number"  # a host's index in its slice; Google sets it on TPUs, and the request does on GPU VMs


class Boot(TypedDict):
    user: str
    family: str  # a TPU's generation, or a GPU's type
    disk: str | None
    device: str
    writable: bool
    bucket: str | None


class Race(TypedDict):
    store: str
    lease: str
    place: str


class Position(TypedDict, total=False):
    """Where a host is, if `HOST` does not say it all."""

    place: str  # which of the stack's candidates it belongs to
    slices: int
    by_name: bool  # its VM's name ends in its slice and its number there, which counts from 1


class Idle(Position):
    user: str
    store: str
    lease: str
    minutes: float | None
    hosts: int
