"""Real watchers in the simulated world. Each has a thread, but only one runs at a time, so a seed fixes the order."""

import heapq
import itertools
import math
import os
import threading
from contextlib import contextmanager, suppress

import msgspec

from launcher.cluster import MachineState, Observed
from launcher.common.clock import Clock, CloudClock
from launcher.common.errors import BrokenMachine, LauncherError, NoCapacity, Released, Unavailable, bookkeeping
from launcher.common.home import cache
from launcher.cost import ledger, metering
from launcher.history.journal import Journal
from launcher.history.queue import RunQueue
from launcher.host.layout import RunKeys
from launcher.machines.interface import Guard
from launcher.machines.race import Race, call_off
from launcher.machines.race import Stage as RaceStage
from launcher.runs.decide import Timeouts
from launcher.runs.watcher import Watcher
from tests.simulation.line import Entrant
from tests.simulation.world import HOUR, RUN
from tests.support.memory import MemoryBucket

REQUEST = 0.05  # seconds that a request takes
MOST_REFUSALS = {"gpu": 5, "tpu": 8}  # of a VM's restart or a lost slice, before the others must have stopped billing


class Killed(BaseException):
    pass


class Stage:
    def __init__(self, world):
        self.world, self.queue, self.order = world, [], itertools.count()
        self.done, self.errors = threading.Event(), []
        self.updating = None  # the actor that is changing the machines

    def spawn(self, at, actor):
        heapq.heappush(self.queue, (at, next(self.order), actor))

    def hand_over(self, me=None):
        if not self.queue:
            self.done.set()
            return
        at, _, actor = heapq.heappop(self.queue)
        self.world.advance(at)
        if actor is not me:
            actor.turn.release() if actor.thread.ident else actor.thread.start()
            if me:
                me.turn.acquire()

    def play(self):
        self.hand_over()
        assert self.done.wait(600), "the simulation is stuck"
        if self.errors:
            raise self.errors[0]


class Laptop:
    """A computer's two clocks. The wall clock is off by `offset`. Each of `jumps` is a time and a step."""

    def __init__(self, world, offset=0.0, jumps=(), is_virtual=False):
        """The steady clock of a virtual machine stands still while it is suspended."""
        self.world, self.offset, self.jumps, self.is_virtual = world, offset, jumps, is_virtual
        self.suspended = 0.0

    def wall(self):
        return self.world.now + self.offset + sum(step for at, step in self.jumps if at <= self.world.now)

    def steady(self):
        return self.world.now - self.suspended - 1e9


class Actor(Clock):
    """One process with a watcher in it. It is that watcher's clock and its `Driver`."""

    superseded = has_reached_hosts = False

    def __init__(self, stage, script, dies_at=math.inf, nap=None, elsewhere=False, times=None, laptop=None):
        """`nap` is when a laptop's lid closes, and for how long. `times` are ranges of seconds for slow calls."""
        self.stage, self.world, self.script = stage, stage.world, script
        self.dies_at, self.nap, self.elsewhere = dies_at, nap, elsewhere
        self.times = times or {"create": (60, 300), "prepare": (1, 60)}
        self.cluster, self.rng = self.world.cluster, self.world.rng
        self.bucket = MemoryBucket(lambda: self.world.now, self.world.bucket.objects, lambda: self.request("bucket"))
        self.queue = RunQueue(self.bucket, self.bucket, self.cluster.owner)
        self.turn, self.thread = threading.Semaphore(0), threading.Thread(target=self._main, daemon=True)
        self.pulses, self.pulsing, self.prepared = [], False, None
        self.lapsed = False  # it has slept, or been cut off from the bucket, and may have lost the run in mid-action
        self.laptop, self.clock = laptop or Laptop(self.world), None
        self.watcher = Watcher(self, Journal(self.bucket, RUN), Timeouts(), self)

    def _main(self):
        self.clock = CloudClock(self.laptop.wall, self.laptop.steady)
        self.clock.follow(self._ask_the_time)
        try:
            self.script(self)
        except Killed:
            pass
        except BaseException as error:
            self.stage.errors.append(error)
        for lock in self.locks():
            os.close(lock)
        self.stage.hand_over()

    def locks(self):
        presences = self.watcher.presence, self.watcher.attendance
        return [lock for lock in [each and each.lock for each in presences] if lock is not None]

    # The clock

    def now(self):
        """The launcher's real clock, on this laptop. The rest of the actor goes by the world's true time."""
        return self.clock.now()

    def _ask_the_time(self):
        with suppress(Unavailable):
            self.request("bucket")

    def _pause(self, until):
        if self.world.now < self.dies_at:
            self.stage.spawn(min(until, self.dies_at), self)
            self.stage.hand_over(self)
        if self.elsewhere and self.watcher.presence.lock is not None:
            self.elsewhere = False
            cache("watchers", self.watcher.presence.id).unlink()
        if self.world.now >= self.dies_at:
            raise Killed

    def sleep(self, seconds):
        until = self.world.now + seconds
        if self.nap and until >= self.nap[0]:
            self.lapsed, length, self.nap = True, self.nap[1], None
            self._pause(self.world.now + length)
            self.laptop.suspended += length * self.laptop.is_virtual
        while not self.pulsing and (due := min(self.pulses, default=None, key=lambda p: p[0])) and due[0] < until:
            self._pause(max(due[0], self.world.now))
            due[0], self.pulsing = self.world.now + due[1], True
            try:
                due[2]()
            finally:
                self.pulsing = False
        self._pause(max(until, self.world.now))

    @contextmanager
    def every(self, seconds, task):
        pulse = [self.world.now + seconds, seconds, task]
        self.pulses.append(pulse)
        try:
            yield
        finally:
            self.pulses.remove(pulse)

    def request(self, service):
        asked = self.laptop.steady()
        self.sleep(REQUEST)
        if self.world.is_out(service):
            self.lapsed |= service == "bucket"
            self.sleep(10)
            raise Unavailable(f"No answer from the {service}.")
        self.clock.correct(math.floor(self.world.now), asked)

    # The site

    def latest(self):
        self.request("bucket")
        return None if self.world.destroyed else self.world.cluster

    def follow(self, cluster):
        assert cluster.lease == self.cluster.lease
        self.cluster = cluster

    def observe(self):
        try:
            self.request("api")
        except Unavailable as error:
            return Observed(state=MachineState.UNKNOWN, detail=str(error))
        self.cluster = self.world.cluster
        return self.world.seen()

    def _reachable(self):
        self.sleep(REQUEST)
        world = self.world
        if not (world.is_ready and world.answers(0)) or world.is_out("ssh"):
            self.sleep(10)
        return [] if world.is_out("ssh") else [host for host in range(world.count) if world.answers(host)]

    def poll(self, run, attempt):
        hosts, world = self._reachable(), self.world
        key = run, attempt
        known = {host: world.status(world.jobs[key], host) for host in hosts if key in world.machine.disks[host]}
        return {
            host: msgspec.structs.replace(known[host], doomed=self._doomed()) if host in known else None
            for host in hosts
        }

    def _doomed(self):
        return self.world.now < self.world.machine.notice_until

    def complete(self, spec, earlier):
        return spec

    def prepare(self, order):
        world = self.world
        before = len(self._reachable()) == world.count and world.machine.generation
        self.has_reached_hosts |= bool(before)
        self.sleep(self.rng.uniform(*self.times["prepare"]))
        if not before or len(self._reachable()) < world.count or world.machine.generation != before:
            raise LauncherError("Preparing failed: no SSH connection")
        if world.machine.broken:
            raise BrokenMachine(f"Preparing failed: {world.machine.broken}", refused="script" in world.machine.broken)
        if self._doomed():
            raise LauncherError("Preparing failed: it is about to be preempted")
        if world.job and any(process.state == "running" for process in world.job.processes):
            refusal = LauncherError("Preparing failed: it is busy")
            refusal.refused = True
            raise refusal
        self.prepared, commit = order, RunKeys(order["run"]).event(order["commit"])

        def look():  # as the waiting supervisors do
            event = world.bucket.read_json(commit)
            if event and event.get("nonce") == order["nonce"]:
                is_new = (order["run"], order["attempt"]) not in world.jobs
                if is_new and world.machine and world.machine.generation == before:
                    world.start_job(order)
            elif not event and self.prepared is order and self.world.now < self.dies_at:
                world.at(world.now + 2, look)
            elif not event:
                aborted = {"format": 1, "type": "aborted", "at": world.now, "by": "", "reason": "connection lost"}
                world.bucket.create(commit, msgspec.json.encode(aborted))

        self.look = look
        world.at(world.now + 2, look)
        return world.count

    def go(self):
        if self._reachable():
            self.look()

    def cancel_start(self):
        self.prepared = None

    def signal(self, run, attempt, stop):
        for host in self._reachable():
            if (run, attempt) in self.world.machine.disks[host]:
                self.world.signal(self.world.jobs[run, attempt], host, stop)

    def save(self, run, attempt, patterns):
        self._reachable()
        world, job = self.world, self.world.jobs.get((run, attempt))
        return {host for host in range(world.count) if job and world.answers(host) and world.upload(job, host)}

    def save_cut_off(self, run):
        self._reachable()

    @contextmanager
    def _changing_machines(self):
        """Two watchers may overlap here only if one was asleep, and has yet to find out that it has lost the run."""
        self.request("api")
        other = self.stage.updating
        if other and other is not self and self.world.now < other.dies_at and not (other.lapsed or self.lapsed):
            self.world.faults.append("two watchers acted at once")
        self.stage.updating = self
        try:
            yield
        finally:
            if self.stage.updating is self:
                self.stage.updating = None

    def _refuse_if_released(self, restarts=False):
        if (
            self.world.destroyed
            or (self.world.stopped and not restarts)
            or ledger.earliest_release(self.bucket, self.cluster.lease, self.now())
        ):
            raise Released("The machines were released.")

    def replace(self, discard, move, check_turn):
        world = self.world
        with self._changing_machines():
            self._refuse_if_released(restarts=bool(discard))
            if discard and world.machine and (world.stopped or world.machine.halted):
                world.stopped, world.machine.halted = False, True
            elif discard and world.machine and str(world.machine.generation) == discard:
                unused = world.machine.generation != world.job_generation
                if not (world.machine.frozen or world.machine.broken or (unused and world.was_out("ssh", 600))):
                    world.faults.append("a healthy machine was deleted")
                metering.catch_up(self.bucket, self.cluster, world.seen(), self.now())
                world.remove(keep_disks=self.cluster.kind == "gpu")
                world.stopped = False
                if self.cluster.kind == "tpu":
                    cluster = self.cluster
                    metering.close(self.bucket, cluster.stack, cluster.lease, self.now(), "preempted", if_billing=True)
            self.cluster, seen = world.cluster, world.seen()
            metering.catch_up(self.bucket, self.cluster, seen, self.now())
            if seen.state == MachineState.READY:
                return
            if world.line:
                self._race(check_turn)
            elif seen.state != MachineState.PENDING:
                if self.cluster.kind == "tpu":
                    self.sleep(self.rng.uniform(*self.times.get("delete", (5, 40))))
                    check_turn()
                    self._delete_lost_slices(move)
                self.request("api")
                if refusal := world.refusal():
                    self._refused(refusal, move, check_turn)
                world.refusals = 0
                check_turn()
                self._refuse_if_released()
                takes = self.rng.uniform(*self.times["create"])
                world.boot(takes) if world.machine else world.create(takes)
            while world.machine and not world.machine.born:
                self.sleep(2)
            if not world.is_ready:
                raise NoCapacity("It was preempted while it was being created.")
            with bookkeeping("record the machines"):
                metering.catch_up(self.bucket, self.cluster, world.observed(), self.now())

    def _delete_lost_slices(self, move):
        world, machine = self.world, self.world.machine
        if world.share and not move:
            machine.disks = [disk if up else set() for disk, up in zip(machine.disks, machine.up, strict=True)]
        else:
            if world.share and not world.refusals:
                world.faults.append("a slice was given up before the lost one was asked for")
            world.remove()
            metering.catch_up(self.bucket, self.cluster, world.observed(), self.now())

    def _race(self, check_turn):
        def check():
            check_turn()
            self._refuse_if_released()

        def publish(cluster):
            self.request("bucket")
            self.world.cluster = cluster

        order = sorted(self.world.line.places, key=lambda each: each.accelerator != self.cluster.accelerator)
        entrants = [Entrant(self, each) for each in order]
        winner = Race(entrants, self.bucket, 6 * HOUR, Guard(check, publish), self).run().cluster
        publish(winner)
        self.cluster = winner

    def _refused(self, refusal, move, check_turn):
        """Raises, unless the VMs leave for another zone that has room."""
        world = self.world
        self.sleep(45)
        world.refusals += 1
        if move and world.machine:
            check_turn()
            world.halt()
            metering.catch_up(self.bucket, self.cluster, world.observed(), self.now())
            if world.has_other_zone and isinstance(refusal, NoCapacity):
                world.remove()
                return
        if world.share and world.refusals > MOST_REFUSALS[self.cluster.kind]:
            world.faults.append("VMs went on billing while another could not start")
        raise refusal

    def stop_waiting(self):
        self.request("api")
        if (line := self.world.line) and all(line.standing(it.place).stage <= RaceStage.WAITING for it in line.places):
            call_off(self.bucket, self.cluster)
            self.world.remove()

    def release(self, destroy):
        if not destroy and self.cluster.kind == "gpu":
            return self.park()
        with self._changing_machines():
            if self.world.is_out("teardown"):
                self.sleep(20)
                raise LauncherError("Could not confirm that the machines are gone.")
            teardown(self.world, self.bucket, self.sleep)

    def park(self):
        with self._changing_machines():
            world, cluster = self.world, self.world.cluster
            metering.catch_up(self.bucket, cluster, world.seen(), self.now())
            metering.order_release(self.bucket, cluster.lease, self.now(), "idle")
            world.remove(keep_disks=cluster.kind == "gpu")
            metering.close(self.bucket, cluster.stack, cluster.lease, self.now(), "idle", if_billing=True)

    def notify(self, submission, title, body):
        self.world.notifications.append(title)


def teardown(world, bucket, sleep):
    """What a release does, with its bookkeeping."""
    cluster = world.cluster
    with bookkeeping("record the destroy"):
        metering.catch_up(bucket, cluster, world.seen(), world.now)
        metering.announce_release(bucket, cluster.lease, world.now, "destroy")
    sleep(5)
    world.destroyed = True
    world.remove()
    with bookkeeping("close the lease"):
        metering.close(bucket, cluster.stack, cluster.lease, world.now, "destroy")
