"""The faults on the stand-in cloud. Every run has --down, and most need no command but `train`."""

import psutil

from launcher.history.events import Closed, Finished, Verdict
from launcher.machines.local import sshd
from tests.chaos.arena import RUN, Wrong, command_line, send
from tests.chaos.cloud_arena import STACKS, mentions
from tests.chaos.cloud_moments import CloudMoment
from tests.chaos.faults import Faults

AHEAD = "ahead"  # the run that the one under test is queued behind
RESULTS = ("result-*", "best-*")


class CloudFaults(Faults):
    def __init__(self, arena, case):
        self.is_behind = case.fault.startswith("run ahead")
        super().__init__(arena, case, CloudMoment(arena, case, AHEAD if self.is_behind else RUN))
        self.cloud = arena.cloud
        self.more_replacements = 1  # the stack starts with no machines

    def play(self):
        arena, case = self.arena, self.case
        flags = ["--down", *["--up"] * case.fault.endswith("in Pulumi")]
        if case.fault == "run ahead preempted":
            flags += ["--max-preemptions", "2" if case.harsh else "0"]
        self.moment.begin(lambda: self.train(self.moment.run, *flags))
        self.first = self.moment.command
        if self.is_behind:  # it inherits the teardown
            self.ends(self.train(RUN))
        try:
            self.strike()
            arena.until(lambda: arena.events(Closed), "the run to close")
        finally:
            self.cloud.mend()
        self.ends(arena.tpus("collect", RUN, *RESULTS))

    def train(self, run, *flags):
        arena = self.arena
        words = ["-s", self.case.stack, "--name", run, "--sync", arena.code, "--no-jax", *flags]
        words += ["--queue"] * self.case.queued
        return arena.tpus("train", *words, "--", "python", "job.py", arena.stage)

    def survives(self, restarts=0):
        self.restarts, self.lethal = restarts, bool(restarts)
        self.go_on()
        self.ends(self.first)

    def _preempt(self):
        """With a notice, or else so that one host dies and the cloud says why only later."""
        guest = self.arena.guest(self.case.host)
        how = {"host": guest.index, "reported_after": 4} if self.case.harsh else {"notice": 2}
        self.cloud.preempt(guest.machine.name, **({} if self.case.moment == "creating" else how))

    def pod_preempted(self):
        self._preempt()
        self.survives(1)

    slice_preempted = races_winner_preempted = gpu_vm_preempted = pod_preempted

    def zone_full(self):
        """After a preemption: for good where the stack has another zone, and otherwise for a while."""
        zone = self.arena.guest(self.case.host).machine.zone
        self.cloud.refuse(zone)
        if "zones" in STACKS[self.case.stack].config:
            self.arena.after(12, lambda: self.cloud.allow(zone))
        self.pod_preempted()

    def cloud_watcher_killed(self):
        """Outright, or as at Cloud Run's time limit."""
        arena = self.arena

        (watcher,) = self.cloud.run.running
        watcher.kill() if self.case.harsh else watcher.time_out()
        arena.until(lambda: watcher.ended, "the cloud watcher to end")
        self._after_watchers_death()
        self.ends(self.first)

    def train_killed(self):
        """Alone, or with all that it has started, as in a power cut."""
        self.arena.rig.kill(self.first) if self.case.harsh else self.first.kill()
        self.first.wait()
        self._after_watchers_death()

    train_killed_in_pulumi = train_killed

    def _after_watchers_death(self):
        """No cloud watcher starts before the run is in the queue, or once the cloud's check has been deleted."""
        self.arena.skip_silence()
        self.go_on()
        if self.case.moment in ("opened", "destroyed"):
            self.ends(self.arena.tpus("watch", RUN))

    def _outage(self, *services):
        """For less time than the launcher's clients keep trying, or for more."""
        self.cloud.outages = set(services)
        self.arena.after(self.case.linger + (25 if self.case.harsh else 4), self.cloud.outages.clear)

    def api_down(self):
        """A job that runs does not need it, so there the machines are preempted meanwhile."""
        self._outage("tpu", "compute")
        self.pod_preempted() if self.case.moment == "step" else self.survives()

    def bucket_down(self):
        self._outage("storage")
        self.survives()

    def replies_lost(self):
        """The first reply to each change is lost: of the next three changes, or of all but the job's own."""
        lost = set()

        def loses_reply(request):
            is_pulumis = not request.path.startswith(("/upload/", "/storage/", "/compute/", "/v1/", "/v2"))
            is_the_jobs = mentions(request, "/checkpoints/") or "upload_id" in request.query
            if request.method == "GET" or is_pulumis or is_the_jobs or (len(lost) >= 3 and not self.case.harsh):
                return False
            change = request.method, request.url, _uploaded_name(request)
            is_new = change not in lost
            lost.add(change)
            return is_new

        self.cloud.loses_reply = loses_reply
        self.survives()

    def _kill_on_host(self, program):
        processes = sshd.processes(self.arena.guest(self.case.host).ssh)
        victims = [each for each in processes if program in command_line(each)]
        assert victims, f"no {program} among {list(map(command_line, processes))}"
        send(victims, psutil.Process.kill)

    def gcsfuse_killed(self):
        """The job crashes at its next save, through no fault of its own."""
        self._kill_on_host("gcsfuse --")
        self.survives(self.case.moment != "outputs")

    def _ahead_ends(self, verdict):
        self.survives()
        (finished,) = self.arena.until(lambda: self.arena.events(Finished, AHEAD), "the run ahead to end")
        if finished.verdict != verdict:
            raise Wrong(f"the run ahead should have {verdict}: {finished}")

    def run_ahead_crashes(self):
        self._kill_on_host("job.py")
        self._ahead_ends(Verdict.FAILED)

    def run_ahead_preempted(self):
        self._preempt()
        self._ahead_ends(Verdict.SUCCEEDED if self.case.harsh else Verdict.PREEMPTED)

    def run_ahead_cancelled(self):
        self.ends(self.arena.tpus("kill", AHEAD))
        self._ahead_ends(Verdict.CANCELLED)


def _uploaded_name(request):
    return request.body[:1024].partition(b'"name"')[2].partition(b",")[0].partition(b"}")[0]
