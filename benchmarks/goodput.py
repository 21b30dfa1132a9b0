"""A week on a v4-32 that is preempted every 4 hours, with the laptop shut: the real cloud watcher, on a fake clock.

python -m benchmarks.goodput
"""

import argparse
import logging
import os
import random
import tempfile

from tests.simulation.actors import Actor, Stage
from tests.simulation.unattended import WATCHER, Check, record
from tests.simulation.world import HOUR, RUN, START, World, bring_up
from tests.support import samples
from training.cadence import best_interval

WEEK, CYCLE = 7 * 24 * HOUR, 4 * HOUR


def useful_share(times: argparse.Namespace, pause: float, notice: float) -> float:
    cluster, interval = samples.cluster("tpu", 4, watcher=WATCHER), best_interval(pause, CYCLE)
    pace = interval / (interval + pause)
    world = World(cluster, random.Random(0), {RUN: 2 * WEEK}, START, interval, times.write, times.startup, pace)
    stage, spec = Stage(world), samples.spec(RUN, cluster, since=START)
    bring_up(world, spec)
    for cycle in range(round(WEEK / CYCLE)):
        world.at(START + (cycle + 0.5) * CYCLE, lambda: world.preempt(notice, 0))
    slow = {"create": times.create + times.launcher, "delete": times.delete, "prepare": times.prepare}
    slow = {name: (seconds, seconds) for name, seconds in slow.items()}

    def detach(actor: Actor) -> None:
        watcher = record(actor, spec, queued=False)
        watcher.attends = False
        watcher.watch(done=lambda: bool(watcher.submission.attempts))

    def lifetime() -> float:
        """Each cloud watcher is killed at a preemption, which is the worst moment."""
        return times.crash - (world.now + times.watcher - START - CYCLE / 2) % times.crash

    check = Check(stage, lambda: times.watcher, lifetime, slow, START + WEEK)
    stage.spawn(START, Actor(stage, detach, times=slow))
    stage.spawn(START, Actor(stage, check.run, START + WEEK))
    stage.play()
    assert not world.faults, world.faults
    return world.runs[RUN].useful / WEEK


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default, meaning in (
        ("create", 300, "Google creates the TPU"),
        ("delete", 30, "Google deletes the dead one"),
        ("launcher", 10, "the launcher asks for those two and sees them done"),
        ("prepare", 20, "a new host gets code and packages"),
        ("startup", 45, "the trainer imports, restores and loads its compiled step"),
        ("watcher", 120, "a cloud watcher starts and installs its packages"),
        ("crash", 24 * HOUR, "a cloud watcher is killed again"),
        ("write", 15, "a checkpoint is written in the background"),
    ):
        parser.add_argument(f"--{name}", type=float, default=default, help=f"seconds in which {meaning}")
    times = parser.parse_args(words)
    limit = 1 - times.create / CYCLE
    print(f"\n### Goodput\n\n{vars(times)}; the limit that create time alone sets is {limit:.2%}\n")
    print("| A save pauses training for | Saves every | Notice | Useful time | Of the limit |\n|---|---|---|---|---|")
    logging.disable()
    with tempfile.TemporaryDirectory() as os.environ["LAUNCHER_HOME"]:
        for pause, notice in ((0.5, 30), (0.5, 0), (3, 30), (3, 0)):
            share = useful_share(times, pause, notice)
            every, warned = best_interval(pause, CYCLE), f"{notice} s" if notice else "none"
            print(f"| {pause} s | {every:.0f} s | {warned} | {share:.2%} | {share / limit:.2%} |", flush=True)


if __name__ == "__main__":
    main()
