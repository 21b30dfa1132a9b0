"""From a seed to a case: which fault, at which moment, on which host."""

import random
from dataclasses import dataclass

from tests.chaos.arena import HOSTS
from tests.chaos.cloud_arena import STACKS

PHASES = {  # of each moment; moments.py says how it is reached
    "creating": "create",
    "agent": "sync",
    "code": "sync",
    "resolve": "set-up",
    "install": "set-up",
    "prepared": "start",
    "go": "start",
    "step": "running",
    "writing": "saving",
    "checkpoint": "saving",
    "outputs": "saving",
    "replacing": "replace",
    "replaced": "replace",
    "closing": "teardown",
    "destroying": "teardown",
}
PREPARING = ("agent", "code", "resolve", "install")
UNDER_WAY = ("prepared", "go", "step", "writing", "checkpoint", "outputs")
ON_HOSTS = (*PREPARING, *UNDER_WAY)

MOMENTS = {  # at which each kind of fault can strike
    "host killed": (*ON_HOSTS, "replaced", "closing"),
    "host frozen for a while": (*ON_HOSTS, "replaced"),
    "host frozen for good": ("code", "install", "go", "step", "outputs", "closing"),
    "host refuses connections": (*ON_HOSTS, "replaced"),
    "supervisor killed": UNDER_WAY,
    "connection cut": ON_HOSTS,
    "connection frozen": ("agent", "code", "install", "prepared", "go", "step"),
    "host's disk full": ON_HOSTS,
    "bucket full": (*ON_HOSTS, "replacing", "destroying"),
    "preempted with notice": (*ON_HOSTS, "replaced"),
    "preempted without notice": (*ON_HOSTS, "replaced", "closing"),
    "launcher killed": tuple(PHASES),
    "engine killed": ("creating",),
    "launcher and engine killed": ("creating",),
    "unknown errors": ("step", "outputs"),
    "clock jumps": ("install", "step", "outputs", "replacing", "closing"),
    "two watchers": ("install", *UNDER_WAY, "replacing", "closing", "destroying"),
}
LOCAL_PAIRS = [(fault, moment) for fault, moments in MOMENTS.items() for moment in moments]
random.Random(0).shuffle(LOCAL_PAIRS)

CLOUD_PHASES = {  # cloud_moments.py says how each moment is reached
    "opened": "record",
    "entered": "record",
    "waiting": "create",
    "node filed": "create",
    "request filed": "create",
    "group filed": "create",
    "VM filed": "create",
    "creating": "create",
    "code": "sync",
    "go": "start",
    "step": "running",
    "writing": "saving",
    "checkpoint": "saving",
    "outputs": "saving",
    "finished": "teardown",
    "destroying": "teardown",
    "destroyed": "teardown",
}
FILED = ("node filed", "request filed", "group filed", "VM filed")
TEARDOWN = ("finished", "destroying", "destroyed")
CLOUD_MOMENTS = {
    "pod preempted": ("creating", "code", "go", "writing", "checkpoint", "outputs", "finished"),
    "slice preempted": ("creating", "code", "go", "step", "checkpoint", "outputs"),
    "race's winner preempted": ("code", "go", "step", "outputs"),
    "GPU VM preempted": ("creating", "code", "go", "step", "writing", "checkpoint", "outputs", "finished"),
    "zone full": ("code", "step", "checkpoint", "outputs"),
    "cloud watcher killed": ("waiting", *FILED, "creating", "code", "go", "step", "outputs", *TEARDOWN),
    "train killed": ("opened", "entered", "waiting", "request filed", "code", "go", *TEARDOWN),
    "train killed in Pulumi": ("request filed", "group filed", "creating"),
    "API down": ("waiting", *FILED, "step", "finished", "destroying"),
    "bucket down": ("request filed", "creating", "code", "go", "checkpoint", "outputs", *TEARDOWN),
    "replies lost": (*FILED, "go", "finished", "destroying"),
    "gcsfuse killed": ("go", "step", "checkpoint", "outputs"),
    "run ahead crashes": ("step", "checkpoint"),
    "run ahead preempted": ("code", "step", "outputs"),
    "run ahead cancelled": ("waiting", "step"),
}
CLOUD_PAIRS = [(fault, moment) for fault, moments in CLOUD_MOMENTS.items() for moment in moments]
PAIRS = LOCAL_PAIRS + CLOUD_PAIRS
STACKS_FOR = {  # the faults and moments that only some of the cloud's stacks can have
    "pod preempted": {"pod", "group"},
    "slice preempted": {"slices", "queued-slices"},
    "race's winner preempted": {"race"},
    "GPU VM preempted": {"gpus", "flex-gpus"},
    "VM filed": {"gpus"},
    "node filed": {"pod", "slices"},
    "request filed": {"race", "queued-slices"},
    "group filed": {"group", "flex-gpus"},
    "creating": {"pod", "slices", "group", "gpus"},
}


@dataclass(frozen=True)
class Case:
    seed: int
    fault: str
    moment: str
    host: int
    recovering: bool  # the moment is one of the recovery from an earlier preemption
    down: bool
    harsh: bool  # picks between a fault's two variants
    linger: float  # seconds for which the moment lasts after the fault
    stack: str = "local"
    queued: bool = False  # `train --queue` returns at once, and leaves the run to the cloud watcher

    @property
    def in_cloud(self):
        return self.stack != "local"

    @property
    def phase(self):
        return (CLOUD_PHASES if self.in_cloud else PHASES)[self.moment]

    @property
    def recorded(self):
        """Whether the run is in the bucket by the time of the fault."""
        return self.recovering or self.moment != "agent"

    def __str__(self):
        flags = [name for name in ("queued", "recovering", "down", "harsh") if getattr(self, name)]
        notes = [self.stack, f"host {self.host}", *flags]
        return f"{self.fault} in {self.phase} ({self.moment}; {', '.join(notes)})"


def case_of(seed):
    """Any `len(PAIRS)` seeds in a row cover every fault at every one of its moments."""
    fault, moment = PAIRS[seed % len(PAIRS)]
    return (_cloud_case if fault in CLOUD_MOMENTS else _local_case)(seed, fault, moment, random.Random(seed))


def _cloud_case(seed, fault, moment, chance):
    stack = chance.choice(sorted(STACKS_FOR.get(fault, STACKS.keys()) & STACKS_FOR.get(moment, STACKS.keys())))
    first_only = fault.startswith(("run ahead", "train killed in")) or CLOUD_PHASES[moment] == "record"
    first_only |= stack == "gpus" and moment in ("VM filed", "creating")  # a preempted VM is only started again
    needs_queue = fault.startswith(("run ahead", "cloud watcher"))
    return Case(
        seed=seed,
        fault=fault,
        moment=moment,
        host=chance.randrange(STACKS[stack].hosts),
        recovering=chance.random() < 0.35 and not first_only,
        down=True,
        harsh=chance.random() < 0.5,
        linger=chance.choice([0, 0, 0.5, 2]),
        stack=stack,
        queued=needs_queue or (chance.random() < 0.75 and not fault.startswith("train killed")),
    )


def _local_case(seed, fault, moment, chance):
    first_only = moment in ("creating", "code", "resolve")  # host 0 does these for all, once
    likely = 0.6 if fault.startswith(("preempted", "two")) else 0.15
    return Case(
        seed=seed,
        fault=fault,
        moment=moment,
        host=0 if first_only else chance.randrange(HOSTS),
        recovering=PHASES[moment] == "replace" or (chance.random() < likely and not first_only),
        down=chance.random() < 0.15 or PHASES[moment] == "teardown" or fault == "unknown errors",
        harsh=chance.random() < 0.5,
        linger=chance.choice([0, 0, 0.5, 2]),
    )
