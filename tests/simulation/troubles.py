"""The faults of a history, drawn from its seed."""

from launcher.common.records import encode
from launcher.history.events import Cancel, Verdict
from tests.simulation.actors import Laptop, teardown
from tests.simulation.world import HOUR, KEYS, START

DUDS = ("frozen", "the startup script failed", "its host key is not the one that the cloud announced")


def schedule(world, rng, span, on_destroy=lambda: None):
    """Schedules faults. Returns the verdicts, besides success, that they make right."""
    excuses = set()

    def sometime():
        return START + 5 + rng.uniform(0, span)

    for _ in range(rng.randrange(6)):
        notice, late = rng.choice([0, 0, 5, 30]), rng.choice([0, 0, 20, 80])
        world.at(sometime(), lambda notice=notice, late=late: world.preempt(notice, late))
    for what, longest in (("api", 900), ("bucket", 300), ("ssh", 500), ("capacity", 1800)):
        for _ in range(rng.randrange(3)):
            start = sometime()
            world.outages[what].append((start, start + rng.uniform(10, longest)))

    def hang():
        if world.job:
            world.job.stuck = True

    def freeze():
        if world.is_ready and world.job and world.job.processes[0].state == "running":
            world.machine.frozen = True

    def crash():
        if world.job and world.is_ready:
            world.exit(world.job, 1, 7)

    def cancel():
        world.bucket.write(KEYS.cancel, encode(Cancel(opened=0, grace=30)))

    def destroy():
        on_destroy()
        world.destroyed = True
        teardown(world, world.bucket, lambda _: None)

    for chance, action, verdict in (
        (0.1, hang, None),
        (0.05, freeze, None),
        (0.1, crash, Verdict.FAILED),
        (0.05, cancel, Verdict.CANCELLED),
        (0.07, destroy, Verdict.CANCELLED),
    ):
        if rng.random() < chance:
            world.at(sometime() + 600, action)
            excuses.add(verdict)
    return excuses


def schedule_errors(world, rng, span):
    """Schedules errors that pass, and replacements that no job can start on. None excuses a run from succeeding."""
    for what, longest in (("errors", 3000), ("teardown", 1200)):
        for _ in range(rng.randrange(3)):
            start = START + rng.uniform(0, span)
            world.outages[what].append((start, start + rng.uniform(10, longest)))
    world.bad_replacements = rng.choices(["", "", *DUDS], k=rng.randrange(4))
    world.has_other_zone = rng.random() < 0.5


def laptop(world, rng, span):
    offset = rng.choice([0, 0, 600, -600, 5 * HOUR, -5 * HOUR])
    jumps = [(START + rng.uniform(0, span), rng.choice([HOUR, -HOUR, 30, -offset])) for _ in range(rng.randrange(3))]
    return Laptop(world, offset, jumps, is_virtual=rng.random() < 0.3)
