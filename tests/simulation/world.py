"""A cloud, its machines and a training job on a fake clock. It knows the truth that the watcher has to work out."""

import bisect
import heapq
import itertools
import math
from dataclasses import dataclass, field

from launcher.cluster import MachineState, Observed
from launcher.common.errors import Forbidden, LauncherError, NoCapacity
from launcher.common.records import encode
from launcher.cost import budget, ledger
from launcher.cost.records import HostUptime, ReleaseOrder
from launcher.history.status import Progress, Status, Stop
from launcher.host.layout import LeaseKeys, RunKeys
from launcher.host.limits import PEER_GRACE, SAVE_MARGIN
from launcher.host.monitor import DOWN_DELAY
from launcher.host.stalls import IDLE_LIMIT
from tests.simulation.line import Line
from tests.support.memory import MemoryBucket

START = 1_800_000_000.0
HOUR = 3600.0
RATE = 36.0
RUN = "sim"
KEYS = RunKeys(RUN)
TICK = 2.0  # seconds between the hosts' looks at the bucket
BEAT = 10.0


@dataclass
class Process:
    """One host's supervisor and job."""

    state: str = "running"
    code: int | None = None
    cause: str | None = None
    ended: float | None = None
    kill_at: float = math.inf
    beat_at: float = 0
    uploaded_at: float = math.inf  # when the upload of its last snapshot ends
    saved: bool = False


@dataclass
class Truth:
    """Of one run."""

    keys: RunKeys
    target: float  # seconds of training
    useful: float = 0.0  # the most work that any attempt has reached
    complete: bool = False
    has_model: bool = False  # whether host 0's last snapshot is in the bucket


@dataclass
class Job:
    truth: Truth
    attempt: int
    order: dict
    started: float
    work: float  # seconds of training done; a step is a second
    processes: list
    first: float = 0
    active_at: float = 0
    stuck: bool = False
    saving: tuple | None = None  # the step being saved, and when that is done
    last_saved: float = 0


@dataclass
class Machine:
    generation: int
    ready_at: float
    up: list  # for each host: whether it runs
    born: bool = False
    changed_at: float = 0
    reported_at: float = 0  # until then, the API still shows it as it was before a preemption
    notice_until: float = 0
    frozen: bool = False
    broken: str = ""  # how it booted badly
    halted: bool = False  # a watcher stopped its VMs, which the cloud reports as it would a user's stop
    changes: dict = field(default_factory=dict)  # when each host last started (1) and stopped (-1)
    disks: list = field(default_factory=list)  # for each host: the attempts that its disk has seen


class World:
    def __init__(self, cluster, rng, targets, start, save_every=300.0, save_time=15.0, startup=40.0, pace=1.0):
        """`targets` are each run's seconds of training. `pace` is the share of a job's time that saves leave it."""
        self.cluster, self.rng = cluster, rng
        self.runs = {run: Truth(RunKeys(run), target) for run, target in targets.items()}
        self.save_every, self.save_time, self.startup, self.pace = save_every, save_time, startup, pace
        self.now = start
        self.bucket = MemoryBucket(lambda: self.now)
        self.count, self.generations, self.order = len(cluster.hosts), itertools.count(1), itertools.count()
        self.machine, self.jobs, self.job = None, {}, None
        self.timers, self.faults = [], []
        self.line = Line(self) if cluster.queued else None
        self.billed = 0.0  # seconds of the whole stack at RATE
        self.readings = [(start, 0.0)]  # of `billed`, in time order
        self.notifications, self.hosts_ask_for_release = [], False
        self.destroyed = self.stopped = False
        self.outages = {what: [] for what in ("api", "bucket", "ssh", "capacity", "errors", "forbidden", "teardown")}
        self.upload_time = 0.0  # of host 0's last snapshot, once the job is complete
        self.upload_fails = False  # its supervisor gives up on that, and leaves it to the watcher
        self.refusals = 0  # in a row, of a create or a restart
        self.has_other_zone = False
        self.bad_replacements = []  # what goes wrong with the next replacements: "frozen", or how they boot badly
        self.job_generation = None  # of the machines that the latest job started on
        self.repeat(TICK, self._tick)
        self.repeat(BEAT, lambda: self._record_uptime(0))
        self.repeat(BEAT, lambda: self._record_uptime(1))
        self.repeat(60, self._scheduled_check)

    def at(self, when, action):
        heapq.heappush(self.timers, (when, next(self.order), action))

    def repeat(self, every, action):
        def again():
            action()
            self.at(self.now + every, again)

        self.at(self.now + self.rng.uniform(0, every), again)

    def advance(self, to):
        while self.timers and self.timers[0][0] <= to:
            when, _, action = heapq.heappop(self.timers)
            self._move(when)
            action()
        self._move(to)

    def _move(self, to):
        if to > self.now:
            cluster = self.line.seated.cluster if self.line and self.line.seated else self.cluster
            self.billed += self.share * (to - self.now) * cluster.price.hourly / RATE
            self.now = to
            self.readings.append((to, self.billed))

    def billed_by(self, at):
        return self.readings[max(0, bisect.bisect(self.readings, (at, math.inf)) - 1)][1]

    def is_out(self, what):
        return any(start <= self.now < end for start, end in self.outages[what])

    def was_out(self, what, within):
        return any(start <= self.now and self.now - within < end for start, end in self.outages[what])

    def refusal(self):
        """The error that a create or a restart meets now, if any."""
        errors = {
            "capacity": NoCapacity("There is no more capacity in the zone."),
            "errors": LauncherError("An error that nobody has reported yet."),
            "forbidden": Forbidden("User does not have permission."),
        }
        return next((error for what, error in errors.items() if self.is_out(what)), None)

    # Machines

    @property
    def share(self):
        return sum(self.machine.up) / self.count if self.machine else 0

    @property
    def is_ready(self):
        return self.share == 1

    def create(self, takes):
        if self.machine and (any(self.machine.up) or not self.machine.born):
            self.faults.append("two live machines")
        disks = [set() for _ in range(self.count)]
        self.machine = Machine(next(self.generations), 0, [False] * self.count, disks=disks)
        self.boot(takes)

    def boot(self, takes):
        machine = self.machine
        machine.born, machine.halted, machine.ready_at = False, False, self.now + takes

        def ready():
            if self.machine is machine and not self.stopped:
                machine.changes |= {(host, 1): self.now for host, up in enumerate(machine.up) if not up}
                machine.born, machine.up, machine.changed_at = True, [True] * self.count, self.now
                dud = self.bad_replacements.pop(0) if self.bad_replacements and takes else ""
                machine.generation, machine.notice_until = next(self.generations), 0
                machine.frozen, machine.broken = dud == "frozen", "" if dud == "frozen" else dud

        self.at(machine.ready_at, ready)

    def _take(self, hosts):
        for host in hosts:
            self.machine.up[host], self.machine.changed_at = False, self.now
            self.machine.changes[host, -1] = self.now
            if self.job and self.job.processes[host].state in ("running", "saving"):
                self.job.processes[host].state = "lost"

    def preempt(self, notice, reported_after):
        machine = self.machine
        if not self.is_ready or machine.notice_until > self.now:
            return
        victims = [self.rng.randrange(self.count)] if self.cluster.kind == "gpu" else range(self.count)
        if self.cluster.slices > 1:
            victims = self.rng.choice([victims[: self.count // 2], victims[self.count // 2 :]])
        machine.notice_until = self.now + notice

        def take():
            if self.machine is machine and self.is_ready:
                self._take(victims)
                machine.reported_at, machine.notice_until = self.now + reported_after, 0

        self.at(self.now + notice, take)

    def remove(self, keep_disks=False):
        self.line.clear() if self.line else self.remove_machine(keep_disks)

    def remove_machine(self, keep_disks=False):
        if self.machine:
            self._take([host for host, up in enumerate(self.machine.up) if up])
            self.machine.born, self.machine.reported_at = True, 0
        self.stopped, self.machine = keep_disks, self.machine if keep_disks else None

    def halt(self):
        self._take([host for host, up in enumerate(self.machine.up) if up])
        self.machine.halted = True

    def _scheduled_check(self):
        keys, deadline = LeaseKeys(self.cluster.lease.id), self.cluster.lease.deadline
        orders = [self.bucket.load(keys.order(cause), ReleaseOrder) for cause in ("budget", "idle")]
        due = any(order and order.at <= self.now for order in orders) or (deadline and deadline <= self.now)
        if due and (self.cluster.kind == "tpu" or self.share):
            self.remove(keep_disks=self.cluster.kind == "gpu")
        elif self.line:
            self.line.check()

    def _record_uptime(self, worker):
        for slice_ in range(self.cluster.slices):
            host = slice_ * self.cluster.hosts_per_slice + worker
            if worker < self.cluster.hosts_per_slice and self.answers(host):
                since = self.machine.changes[host, 1]
                key = f"{LeaseKeys(self.cluster.lease.id).uptimes}{since:.0f}-{host}.json"
                place = self.line.seated.cluster.place if self.line else ""
                self.bucket.write(key, encode(HostUptime(since=since, at=self.now, slice=slice_, place=place)))

    def seen(self):
        """What the cloud says of the machines that the bucket names."""
        return self.line.observed(self.cluster.place) if self.line else self.observed()

    def observed(self):
        machine, gpu = self.machine, self.cluster.kind == "gpu"
        if machine is None:
            return Observed(state=MachineState.MISSING, has_times=gpu)
        generation, since = str(machine.generation), machine.changed_at if gpu else None
        changes = tuple((at, step / self.count) for (_, step), at in machine.changes.items() if gpu)
        if self.now < machine.reported_at:
            earlier = tuple(change for change in changes if change[0] < machine.changed_at)
            return Observed(state=MachineState.READY, generation=generation, billing=1, changes=earlier, has_times=gpu)
        state = MachineState.READY if self.is_ready else MachineState.PREEMPTED
        state = (
            MachineState.STOPPED if self.stopped or machine.halted else state if machine.born else MachineState.PENDING
        )
        return Observed(
            state=state, generation=generation, billing=self.share, since=since, changes=changes, has_times=gpu
        )

    # The job

    def answers(self, host):
        return bool(self.machine) and self.machine.up[host] and not (self.machine.frozen and host == 0)

    def start_job(self, order):
        if self.job and any(process.state == "running" for process in self.job.processes):
            self.faults.append("two jobs on one host")
        truth = self.runs[order["run"]]
        marks = [item.key for item in self.bucket.items(truth.keys.checkpoints) if item.key.endswith("success.txt")]
        complete = [int(key.split("/")[-2]) for key in marks]
        if order["resume_step"] != max(complete, default=None):
            self.faults.append(f"resumed from {order['resume_step']}, not from {max(complete, default=None)}")
        work = order["resume_step"] or 0
        processes = [Process(state="running" if self.answers(host) else "lost") for host in range(self.count)]
        self.job = Job(truth, order["attempt"], order, self.now, work, processes, work, self.now, last_saved=work)
        self.jobs[order["run"], order["attempt"]], self.job_generation = self.job, self.machine.generation
        for host in range(self.count):
            if self.answers(host):
                self.machine.disks[host].add((order["run"], order["attempt"]))

    def status(self, job, host):
        process, progress = job.processes[host], None
        if host == job.attempt % self.count and job.work > job.first:
            first = {"first_step": int(job.first), "first_at": job.started + self.startup, "longest_gap": 1}
            progress = Progress(
                step=int(job.work), total=int(job.truth.target), loss="1", speed=None, at=job.active_at, **first
            )
        times = {"started": job.started, "beat": self.now, "active_at": job.active_at, "ended": process.ended}
        ending = {"code": process.code, "cause": process.cause, "saved": process.saved}
        unsaved = (
            ("model.pt",)
            if host == 0 and process.code == 0 and job.work >= job.truth.target and not process.saved
            else ()
        )
        return Status(state=process.state, progress=progress, unsaved=unsaved, **times, **ending)

    def upload(self, job, host):
        """The host stores its last snapshot. False if its disk is not the one that the attempt ran on."""
        if (job.order["run"], job.attempt) not in self.machine.disks[host]:
            return False
        job.processes[host].saved = True
        job.truth.has_model |= host == 0 and job.work >= job.truth.target
        return True

    def signal(self, job, host, stop):
        process = job.processes[host]
        if process.state == "running":
            process.kill_at = min(process.kill_at, self.now + stop.grace)
            if process.cause is None:
                process.cause = stop.cause
                self.bucket.create(job.truth.keys.stop(job.attempt), encode(stop))

    def exit(self, job, host, code):
        process = job.processes[host]
        if process.state == "running":
            process.state, process.code, process.ended = "saving", code, self.now
            if code and process.cause is None:
                self.bucket.create(job.truth.keys.stop(job.attempt), encode(Stop(cause="failed", grace=PEER_GRACE)))
            is_model = host == 0 and code == 0 and job.work >= job.truth.target
            process.uploaded_at = self.now + self.upload_time * is_model
            self._save(job, host, fails=is_model and self.upload_fails)

    def _save(self, job, host, fails):
        process = job.processes[host]
        if process.state != "saving" or not self.answers(host):
            return
        if self.now < process.uploaded_at:
            self.at(self.now + BEAT, lambda: self._save(job, host, fails))
        else:
            process.state = "exited"
            if not fails:
                self.upload(job, host)
            if self.hosts_ask_for_release and all(each.saved for each in job.processes):
                self._ask_for_release(job)
        self.bucket.write(job.truth.keys.status(job.attempt, host), encode(self.status(job, host)))

    def _ask_for_release(self, job):
        """As the last host to finish does, in case no watcher is alive."""
        spec = self.bucket.read_json(job.truth.keys.event(job.order["opened"]))["spec"]
        causes, keys = {each.cause for each in job.processes}, LeaseKeys(self.cluster.lease.id)
        is_retried = any(each.code for each in job.processes) and spec["policy"]["restarts"]
        if "budget" in causes:
            self.bucket.write(keys.order("budget"), encode(ReleaseOrder(at=self.now)))
        elif spec["down"] and causes <= {None, "failed", "cancelled"} and not is_retried:
            self.bucket.write(keys.order("idle"), encode(ReleaseOrder(at=self.now + DOWN_DELAY)))

    def _tick(self):
        job = self.job
        living = [h for h, p in enumerate(job.processes) if p.state == "running" and self.answers(h)] if job else []
        if not living:
            return
        stop = self.bucket.load(job.truth.keys.stop(job.attempt), Stop)
        for cause in ("budget", "deadline"):
            if self.now >= (job.order[f"{cause}_stop"] or math.inf):
                stop = stop or Stop(cause=cause, grace=SAVE_MARGIN)
        if job.stuck and self.now > job.active_at + IDLE_LIMIT:
            stop = stop or Stop(cause="stalled", grace=PEER_GRACE)
        if self.now < self.machine.notice_until:
            stop = stop or Stop(cause="notice", grace=SAVE_MARGIN)
        for host in living:
            process = job.processes[host]
            if stop:
                self.signal(job, host, stop)
            if self.now >= process.beat_at:
                process.beat_at = self.now + BEAT
                self.bucket.write(job.truth.keys.status(job.attempt, host), encode(self.status(job, host)))
        if len(living) == self.count and not job.stuck:
            self._train(job, interrupted=stop is not None)
        elif not job.stuck and self.rng.random() < 0.3:
            self.exit(job, self.rng.choice(living), 1)  # a survivor gives up on its peer, and looks like a crash
        for host in living:
            if self.now >= job.processes[host].kill_at:
                self.exit(job, host, 137)

    def _train(self, job, interrupted):
        """An interrupted job saves, then exits 0: the trap for a false success."""
        if job.saving and self.now >= job.saving[1]:
            self.bucket.write(f"{job.truth.keys.checkpoints}{job.saving[0]}/commit_success.txt", b"")
            for name in ("commit_success.txt", "shard"):
                self.bucket.delete(f"{job.truth.keys.checkpoints}{job.last_saved}/{name}")
            job.last_saved, job.saving = job.saving[0], None
        ending = interrupted or job.work >= job.truth.target
        if not ending and self.now > job.started + self.startup:
            job.work, job.active_at = min(job.work + TICK * self.pace, job.truth.target), self.now
            job.truth.useful = max(job.truth.useful, job.work)
        unsaved = int(job.work) - job.last_saved
        if not job.saving and unsaved >= (1 if ending else self.save_every):
            job.saving = (int(job.work), self.now + self.save_time)
            self.bucket.write(f"{job.truth.keys.checkpoints}{int(job.work)}/shard", b"")
        if ending and not job.saving:
            job.truth.complete |= job.work >= job.truth.target
            for host in range(self.count):
                self.exit(job, host, 0)


def bring_up(world, spec):
    """The stack is up, and `train` is about to open the run."""
    ledger.record(world.bucket, world.cluster, START - 1, 0, "requested")
    world.create(0)
    world.advance(START)
    ledger.record(world.bucket, world.cluster, START, 1, "created")
    budget.schedule_budget_release(world.bucket, world.cluster, spec.budget, START, START)
