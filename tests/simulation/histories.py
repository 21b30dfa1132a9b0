"""Seeded histories of preemptions, outages, errors, bad machines, wrong clocks, slow uploads and watcher deaths.

Even seeds have one run and only laptops to watch it. Odd ones shut the laptop on a queue, as in unattended.py.
Some of each have a race or two slices, as in line.py.

python -m tests.simulation.histories 1000
"""

import logging
import os
import random
import sys
import tempfile
from collections import Counter
from functools import partial

from launcher.common.errors import Unavailable
from launcher.history.events import Budget, Policy, Verdict
from tests.simulation import troubles, unattended
from tests.simulation.actors import Actor, Stage
from tests.simulation.judge import MARGIN, judge
from tests.simulation.line import with_a_way
from tests.simulation.world import HOUR, RATE, RUN, START, World, bring_up
from tests.support import samples


def begin(world, spec):
    """Returns the script of `train`."""
    bring_up(world, spec)

    def train(actor):
        assert actor.watcher.open(spec)
        actor.watcher.watch()

    return train


def play(seed):
    rng = random.Random(seed)
    target = rng.randrange(1800, 5400, 2)
    deadline = START + rng.uniform(0.6, 3) * target if rng.random() < 0.25 else None
    budget = Budget(usd=RATE * rng.uniform(0.5, 2) * target / HOUR) if rng.random() < 0.4 else None
    cluster = samples.cluster(rng.choice(["tpu", "tpu", "gpu"]), rng.choice([2, 4]), RATE, START - 1, deadline)
    cluster = with_a_way(cluster, seed)
    spec = samples.spec(RUN, cluster, since=START, down=True, budget=budget, policy=Policy(restarts=rng.randrange(2)))
    world = World(cluster, rng, {RUN: target}, START)
    stage, train = Stage(world), begin(world, spec)
    excuses = troubles.schedule(world, rng, 1.3 * target) | ({Verdict.OVER_BUDGET} if budget or deadline else set())
    troubles.schedule_errors(world, random.Random(f"errors {seed}"), 1.3 * target)
    uploads = random.Random(f"uploads {seed}")
    world.upload_time, world.upload_fails = uploads.choice([0, 0, 60, 900]), uploads.random() < 0.1
    laptop = partial(troubles.laptop, world, random.Random(f"clocks {seed}"), 1.3 * target)

    def watch(actor):
        actor.watcher.watch()

    def cron(actor):
        try:
            actor.watcher.catch_up()
        except Unavailable:
            return

    def nap(at):
        return (at + rng.uniform(0, target / 2), rng.uniform(30, 900)) if rng.random() < 0.3 else None

    at, watchers = START, rng.randrange(1, 6)
    for number in range(watchers):
        dies_at = at + 2 + rng.uniform(0, 1) ** 2 * target if number < watchers - 1 else START + 48 * HOUR
        script = watch if number else train
        stage.spawn(at, Actor(stage, script, dies_at, nap(at + 2), rng.random() < 0.5, laptop=laptop()))
        at = max(at + 2, dies_at + rng.choice([-600, 0, 30, 1200]) * rng.random())
    for _ in range(rng.randrange(4)):
        actor = Actor(stage, cron, START + 48 * HOUR, elsewhere=True, laptop=laptop())
        stage.spawn(START + 2 + rng.uniform(0, 2 * target), actor)
    stage.play()
    world.advance(world.now + 600)
    return judge(world, [spec], excuses, watchers)


def main(count, first=0):
    logging.disable()
    with tempfile.TemporaryDirectory() as os.environ["LAUNCHER_HOME"]:
        outcomes = {seed: (unattended.play if seed % 2 else play)(seed) for seed in range(first, first + count)}
    for seed, outcome in outcomes.items():
        for fault in outcome.faults:
            print(f"seed {seed}: {fault}")
    every = list(outcomes.values())
    print(dict(Counter(verdict for outcome in every for verdict in outcome.verdicts)))
    print(f"{sum(o.attempts for o in every)} attempts, {sum(o.watchers - 1 for o in every)} changes of watcher")
    print(f"largest cost error {max(abs(o.cost_error) for o in every):.2%}")
    print(f"longest billing past a budget {max(o.overrun for o in every):.0f} s, of {MARGIN:.0f} s allowed")
    print(f"{dict(Counter(o.way for o in every))}; a race's loser ran for at most {max(o.lost for o in every):.0f} s")
    failed = sum(bool(outcome.faults) for outcome in every)
    print(f"{count - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
