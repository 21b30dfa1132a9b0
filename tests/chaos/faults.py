"""The faults, what their user does next, and what each may cost the run."""

import shutil

import psutil

from launcher.history.events import Aborted, Stopping
from launcher.machines.local import sshd
from launcher.runs.decide import MOST_BAD_REPLACEMENTS
from tests.chaos.arena import BOUND, HOSTS, RUN, Wrong, command_line, send
from tests.chaos.cases import PREPARING
from tests.chaos.moments import LocalMoment, supervisor

NO_SPACE = ("No space left", "disk is full")


class Faults:
    """A subclass has a method for each kind of fault. By default a fault may cost the run no restart."""

    def __init__(self, arena, case, moment):
        self.arena, self.case, self.moment = arena, case, moment
        self.restarts = 0  # attempts that the fault may cost
        self.more_replacements = 0  # beyond one for each restart
        self.lethal = False  # it may keep its host from starting an attempt that the others have started

    def strike(self):
        getattr(self, self.case.fault.lower().replace("'", "").replace(" ", "_"))()

    def go_on(self):
        self.arena.after(self.case.linger, self.moment.release)

    def ends(self, command, code=0, saying=("",)):
        self.arena.until(lambda: command.poll() is not None, f"tpus {command.args[3]} to end")
        if command.returncode != code or not any(text in command.said() for text in saying):
            wanted = f"{code}" + (f" and {saying[0]!r}" if saying[0] else "")
            raise Wrong(f"tpus {command.args[3]} exited {command.returncode}, in place of {wanted}")


class LocalFaults(Faults):
    """Unless a fault says otherwise, the first command must see the run through."""

    def __init__(self, arena, case):
        super().__init__(arena, case, LocalMoment(arena, case))

    def play(self):
        arena, case = self.arena, self.case
        arena.small_disk = case.host if case.fault == "host's disk full" else None
        arena.until(lambda: True, "the hosts")
        self.moment.begin(lambda: self.train(up=case.moment == "creating"))
        self.first = self.moment.command
        self.host = arena.pod.hosts(HOSTS)[case.host]
        self.strike()

    def train(self, up=False, resume=False):
        flags = ["--up"] * up + ["--down"] * self.case.down
        if resume:
            return self.arena.tpus("train", "-s", "local", "--resume", RUN, *flags)
        flags += ["--sync", self.arena.code, "--no-jax", "--collect", "result-*", "--collect", "best-*"]
        flags += ["--max-cost", "3000"] * (self.case.fault == "clock jumps")  # 50 minutes at the arena's rate
        return self.arena.tpus(
            "train", "-s", "local", "--name", RUN, *flags, "--", "python", "job.py", self.arena.stage
        )

    def watch(self):
        return self.arena.tpus("watch", RUN, "-s", "local")

    def survives(self, restarts=0, lethal=False):
        self.restarts, self.lethal = restarts, lethal
        self.go_on()
        self.ends(self.first)

    def stops(self, saying, mend=lambda: None):
        """The run cannot go on, so `train` must say why. With the cause removed, it continues."""
        self.go_on()
        self.ends(self.first, 1, saying)
        if self.case.down and self.arena.pod.folder.exists():
            raise Wrong("train --down failed and left the hosts up")
        mend()
        shutil.rmtree(self.arena.rig.root / "collected", ignore_errors=True)  # the files of the run that failed
        self.ends(self.train(up=self.case.down or self.case.moment == "creating", resume=self.case.recorded))

    def host_killed(self):
        sshd.end([self.host])
        self.survives(1, lethal=True)

    def _freeze(self):
        frozen = []
        while more := [process for process in sshd.processes(self.host) if process not in frozen]:
            send(more, psutil.Process.suspend)
            frozen += more
        return lambda: send(frozen, psutil.Process.resume)

    def host_frozen_for_a_while(self):
        """Briefly, or until the watcher has given up on it."""
        arena, thaw = self.arena, self._freeze()
        if self.case.harsh and self.case.recorded:
            seen = len(arena.events(Stopping | Aborted))
            arena.when(lambda: len(arena.events(Stopping | Aborted)) > seen or self._overdue(), thaw)
            return self.survives(1, lethal=True)
        arena.after(3, thaw)
        self.survives()

    def _overdue(self):
        """A host that freezes with nothing else running is given up with no `Stopping`."""
        return self.case.moment == "outputs" and self.arena.journal.history.submission.last_end is not None

    def host_frozen_for_good(self):
        """Only a stale heartbeat justifies a replacement, so before a job has started the run can only fail."""
        thaw = self._freeze()
        if self.case.moment in PREPARING:
            return self.stops([f"host {self.case.host}: "], thaw)
        self.survives(1, lethal=True)

    def host_refuses_connections(self):
        """A job that has started needs no SSH, so there the refusal may last."""
        relay = self.arena.relays[self.case.host]
        relay.refuse()
        if not (self.case.harsh and self.case.moment in ("go", "step", "writing", "checkpoint", "outputs")):
            self.arena.after(4, relay.listen)
        self.survives()

    def supervisor_killed(self):
        self.arena.until(lambda: supervisor(self.arena, self.case.host), "a supervisor").kill()
        self.survives(1, lethal=True)

    def connection_cut(self):
        """On the way, or by the end of the host's sshd session."""
        if self.case.harsh:
            sessions = [each for each in sshd.processes(self.host) if command_line(each).startswith("sshd-session")]
            sessions = sessions or [each for each in sshd.processes(self.host) if "@notty" in command_line(each)]
            assert sessions
            send(sessions, psutil.Process.kill)
        else:
            self.arena.relays[self.case.host].cut()
        self.survives()

    def connection_frozen(self):
        """In a set-up, the host goes on with it for long after the launcher has come back."""
        arena, seen = self.arena, len(self.arena.events(Aborted))
        arena.relays[self.case.host].freeze()
        if self.case.moment != "install":
            return self.survives()
        arena.until(lambda: len(arena.events(Aborted)) > seen, "the launcher to notice")
        arena.pause(12)
        self.survives()

    def hosts_disk_full(self):
        self.arena.fill(self.arena.disk)
        if self.case.moment == "outputs":
            return self.survives()
        self.restarts, self.lethal = 1, True
        if self.case.recovering and self.case.moment in PREPARING:  # every new host gets the same full disk
            self.more_replacements = MOST_BAD_REPLACEMENTS
        self.stops(NO_SPACE, self.arena.make_room)

    def bucket_full(self):
        arena = self.arena
        arena.fill(arena.rig.bucket)
        if not self.case.recorded:
            return self.stops(NO_SPACE, arena.make_room)
        arena.after(self.case.linger + (18 if self.case.harsh else 5), arena.make_room)
        self.survives()

    def _preempt(self, notice):
        arena, generation = self.arena, self.arena.generation
        hosts = range(HOSTS) if self.case.harsh else [self.case.host]
        if notice:
            arena.pod.give_notice(hosts)
            arena.after(notice, lambda: arena.pod.preempt(hosts, generation))
        else:
            arena.pod.preempt(hosts, generation)
        self.survives(1, lethal=True)

    def preempted_with_notice(self):
        self._preempt(3)

    def preempted_without_notice(self):
        self._preempt(0)

    def _come_back(self):
        """The same command either starts the run, or starts nothing and says how to take it over."""
        self.first.wait()
        self.go_on()
        if not self.case.recorded:
            return self.ends(self.train())
        if self.case.seed % 2:
            self.ends(self.train(up=self.case.down), 2, [f"tpus watch {RUN}"])
        self.ends(self.watch())

    def launcher_killed(self):
        self.first.kill()
        self._come_back()

    def _engine(self):
        (engine,) = psutil.Process(self.first.pid).children()
        return engine

    def engine_killed(self):
        self._engine().kill()
        self.stops(["Pulumi was killed"])

    def launcher_and_engine_killed(self):
        """With the engine's plugins, as in a power cut, or without. The stack's next update ends any that are left."""
        if self.case.harsh:
            self.arena.rig.kill(self.first)
        else:
            send([psutil.Process(self.first.pid), self._engine()], psutil.Process.kill)
        self._come_back()
        self.ends(self.arena.tpus("down" if self.case.down else "up", "-s", "local"))

    def unknown_errors(self):
        """The next two changes of the hosts fail in words that nobody has seen: a replacement, or else the teardown."""
        arena = self.arena
        for number in (1, 2):
            (arena.stage / f"error-{number}").touch()
        if self.case.moment == "step":
            arena.pod.preempt([self.case.host], arena.generation)
        self.survives(self.case.moment == "step")
        if list(arena.stage.glob("error-*")):
            raise Wrong("the errors were never met")

    def clock_jumps(self):
        """The launcher's clock is set forward or back by hours, under a budget that the run stays well within."""
        (self.arena.stage / "clock").write_text("18000" if self.case.harsh else "-18000")
        self.arena.pause(3)
        self.survives()
        cost = self.arena.rig.json("cost", RUN)["total_usd"]
        if not 0 < cost < BOUND:
            raise Wrong(f"a run at a dollar a second cost ${cost}")

    def two_watchers(self):
        """They join the launcher, or race for its place."""
        watchers = [self.watch(), self.watch()]
        for watcher in watchers:
            self.arena.until(lambda w=watcher: w.poll() is not None or _is_watching(w), "a watcher to start")
        if self.case.harsh:
            self.first.kill()
        self.go_on()
        for command in watchers + [self.first] * (not self.case.harsh):
            self.ends(command)


def _is_watching(command):
    return psutil.Process(command.pid).num_threads() > 1
