"""Histories with the laptop shut: the check starts cloud watchers, late, and they see a queue of runs through."""

import random
from contextlib import nullcontext, suppress

from launcher.cloud_watcher.serve import QueueWatcher
from launcher.cluster import CloudWatcher
from launcher.common.errors import Unavailable
from launcher.common.home import cache
from launcher.common.records import encode
from launcher.cost import metering
from launcher.history.events import CLOUD_WATCHER, Budget, Cancel, Policy, Verdict
from launcher.history.journal import Journal
from launcher.history.queue import HEAD_START, Entry, RunQueue, entry_name
from launcher.host.layout import RunKeys
from launcher.runs.decide import Timeouts
from launcher.runs.turns import DESTROYED
from launcher.runs.watcher import Watcher
from tests.simulation import troubles
from tests.simulation.actors import Actor, Stage
from tests.simulation.judge import judge
from tests.simulation.line import with_a_way
from tests.simulation.world import HOUR, RATE, RUN, START, World, bring_up
from tests.support import samples

WATCHER = CloudWatcher(job="job", notify_secret="")
END = START + 48 * HOUR


class Check:
    """The per-minute check and Cloud Run. `start_delay` and `lifetime` give seconds for each execution."""

    def __init__(self, stage, start_delay, lifetime, times=None, end=END):
        self.stage, self.world = stage, stage.world
        self.start_delay, self.lifetime, self.times, self.end = start_delay, lifetime, times, end
        self.queue = RunQueue(self.world.bucket, self.world.bucket, self.world.cluster.owner)
        self.running, self.starts = None, 0

    def run(self, actor):
        """It keeps the stage going for as long as a run is open."""
        actor.sleep(self.world.rng.uniform(5, 65))
        while self.running or self.queue.entries():
            is_needed = not self.world.is_out("bucket") and self.queue.needs_watcher(self.world.now, HEAD_START)
            if is_needed and not self.running:
                at = self.world.now + self.start_delay()
                self.running = Actor(self.stage, self._serve, min(at + self.lifetime(), self.end), times=self.times)
                self.stage.spawn(at, self.running)
                self.starts += 1
            actor.sleep(60)

    def _serve(self, actor):
        try:
            with suppress(Unavailable):  # the process ends, and the check starts another
                QueueWatcher(actor.queue, lambda *_: nullcontext(actor), CLOUD_WATCHER, clock=actor).serve()
        finally:
            for lock in cache("watchers").glob("*"):  # nobody shares its computer, so only its silence tells
                lock.unlink()
            self.running = None

    def destroy(self):
        """Besides the machines, `pulumi destroy` removes the queue and the watcher's job."""
        self.queue.clear(DESTROYED, self.world.now)
        if self.running:
            self.running.dies_at = self.world.now


def record(actor, spec, queued):
    """What `train` does. Returns the run's watcher."""
    watcher = Watcher(actor, Journal(actor.bucket, spec.run), Timeouts(), actor) if queued else actor.watcher
    due = spec.since if queued else 0
    entry = Entry(name=entry_name(due), at=actor.now(), due=due, runs=(spec.run,))
    assert watcher.open(spec, entry=entry.name, queued=queued)
    actor.queue.add(entry)
    return watcher


def play(seed):
    rng = random.Random(f"unattended {seed}")
    targets = {name: rng.randrange(600, 2400, 2) for name in [RUN, "second", "third"][: rng.randint(1, 3)]}
    work = sum(targets.values())
    deadline = START + rng.uniform(0.6, 4) * work if rng.random() < 0.15 else None
    kind, hosts = rng.choice(["tpu", "tpu", "gpu"]), rng.choice([2, 4])
    cluster = with_a_way(samples.cluster(kind, hosts, RATE, START - 1, deadline, watcher=WATCHER), seed)
    world = World(cluster, rng, targets, START)
    stage, specs, tears_down = Stage(world), [], rng.choice(list(targets))
    for number, (name, target) in enumerate(targets.items()):
        budget = Budget(usd=RATE * rng.uniform(0.5, 2.5) * target / HOUR) if rng.random() < 0.35 else None
        is_for_later = number and number == len(targets) - 1 and rng.random() < 0.3  # as with --start-at
        since = START + (rng.uniform(1, 3) * work if is_for_later else number)
        policy, down = Policy(restarts=rng.randrange(2)), name == tears_down or rng.random() < 0.3
        specs.append(samples.spec(name, cluster, since=since, down=down, budget=budget, policy=policy))
    bring_up(world, specs[0])
    world.hosts_ask_for_release = True

    check = Check(stage, lambda: rng.uniform(20, 180), lambda: rng.choice([END, END, rng.uniform(1, work)]))
    excuses = troubles.schedule(world, rng, 1.3 * work, check.destroy)
    excuses |= {Verdict.OVER_BUDGET} if deadline or any(spec.budget for spec in specs) else set()
    troubles.schedule_errors(world, rng, 1.3 * work)
    world.upload_time, world.upload_fails = rng.choice([0, 0, 60, 900]), rng.random() < 0.1

    def train(actor):
        first = record(actor, specs[0], queued=False)
        for spec in specs[1:]:
            record(actor, spec, queued=True).leave()
        first.watch()

    def come_back(actor):
        _watcher_of(actor, RUN).watch()

    def kill_last(actor):
        world.bucket.write(RunKeys(specs[-1].run).cancel, encode(Cancel(opened=0, grace=30)))
        _watcher_of(actor, specs[-1].run).watch()

    shut_at = START + 4 + rng.choice([0, 1]) * rng.uniform(0, work)
    is_asleep = rng.random() < 0.3  # and it wakes up later, where it was
    nap = (shut_at, rng.uniform(100, 900)) if is_asleep else None
    laptop = troubles.laptop(world, rng, 1.3 * work)
    stage.spawn(START, Actor(stage, train, shut_at + is_asleep * 1500, nap, elsewhere=True, laptop=laptop))
    stage.spawn(START + 1, Actor(stage, check.run, END))
    if rng.random() < 0.3:
        at = shut_at + rng.uniform(0, work)
        stage.spawn(at, Actor(stage, come_back, at + rng.uniform(10, work), elsewhere=True))
    if rng.random() < 0.1:
        stage.spawn(START + 5 + rng.uniform(0, work), Actor(stage, kill_last, END, elsewhere=True))
        excuses.add(Verdict.CANCELLED)
    stage.play()
    world.advance(world.now + 600)
    metering.catch_up(world.bucket, world.cluster, world.seen(), world.now)  # as `cost` does
    if world.destroyed:  # the next command records what the destroy did
        _settle(world, specs)
    return judge(world, specs, excuses | ({Verdict.CANCELLED} if deadline else set()), check.starts + 1)


def _watcher_of(actor, run):
    """Of a command that has found the run."""
    journal = Journal(actor.bucket, run)
    journal.history = Journal(actor.world.bucket, run).refresh()
    actor.watcher = Watcher(actor, journal, Timeouts(), actor)
    return actor.watcher


def _settle(world, specs):
    def status(actor):
        for spec in specs:
            _watcher_of(actor, spec.run).watch(passive=True)

    stage = Stage(world)
    stage.spawn(world.now, Actor(stage, status, END + HOUR))
    stage.play()
