"""Holding a run on the stand-in cloud at a chosen moment: at a gate of the job, or at a request to the cloud."""

from launcher.history.events import Closed, Closing, Postponed
from tests.chaos.arena import Wrong
from tests.chaos.cloud_arena import Hold, mentions
from tests.chaos.moments import Moment
from tests.support.capacity import A, B

FILINGS = {
    "node filed": "/nodes",
    "request filed": "/queuedResources",
    "group filed": "/instanceGroupManagers",
    "VM filed": "/instances",
}
EVENTS = {"opened": "opened", "go": "started", "finished": "finished"}  # the one that has just been written


class CloudMoment(Moment):
    def __init__(self, arena, case, run):
        super().__init__(arena, case)
        self.cloud, self.run = arena.cloud, run

    def release(self):
        super().release()
        if self.case.moment == "waiting":
            self.cloud.refusals.clear()
        self.cloud.hold, self.cloud.holding = None, False

    def _lose_machines(self):
        victim = self.arena.guest(self.case.seed % self.arena.hosts)
        self._prepare()
        self.cloud.preempt(victim.machine.name)

    def _prepare(self):
        cloud, moment = self.cloud, self.case.moment
        self._close(self.gate, self.case.host)
        if moment == "waiting":
            for zone in (A, B):
                cloud.refuse(zone)
        cloud.holding = moment == "creating"
        if moment in (*FILINGS, *EVENTS, "entered", "code", "destroying", "destroyed"):
            cloud.hold = Hold(self._is_awaited, acts_first=True)

    def _is_awaited(self, request):
        moment, is_post = self.case.moment, request.method == "POST"
        if moment in FILINGS:
            return is_post and request.path.endswith(FILINGS[moment])
        if moment in EVENTS:
            return is_post and mentions(request, "/events/") and mentions(request, f'"type":"{EVENTS[moment]}"')
        if moment == "entered":
            return is_post and mentions(request, "queues/") and not mentions(request, "queues/beats/")
        if moment == "code":
            return request.method == "GET" and bool(request.account) and mentions(request, "bundles/")
        parts = FILINGS.values() if moment == "destroying" else ["/jobs"]  # the cloud's check goes after the machines
        is_deleted = request.method == "DELETE" and any(f"{part}/" in request.path for part in parts)
        return is_deleted and bool(self.arena.events(Closing, self.run))

    def _until(self, condition, what):
        """`train --queue` returns at once, so its exit is no end unless it has failed."""

        def has_ended():
            return self.command.poll() or self.arena.events(Closed, self.run)

        self.arena.until(lambda: condition() or has_ended(), what)
        if has_ended():
            raise Wrong(f"the run ended before {what}")

    def _held(self):
        self._until(lambda: self.cloud.hold.is_reached, f"the moment {self.case.moment!r}")

    _opened = _entered = _node_filed = _request_filed = _group_filed = _vm_filed = _held
    _code = _go = _finished = _destroying = _destroyed = _held

    def _waiting(self):
        """Every zone is full, and the watcher has been refused or waits in line."""

        def waits():
            states = [request["state"]["state"] for request in list(self.cloud.tpus.requests.values())]
            return "WAITING_FOR_RESOURCES" in states or self.arena.events(Postponed, self.run)

        self._until(waits, "a wait for capacity")

    def _creating(self):
        def is_coming():
            return sum(len(each.guests) for each in self.cloud.machines) == self.arena.hosts and any(
                each.state in ("CREATING", "PROVISIONING", "STAGING") for each in self.cloud.machines
            )

        self._until(is_coming, "machines on their way")

    def _outputs(self):
        """The victim's job has succeeded, and the snapshot with its result is on its way to the bucket."""
        host = self.case.host
        self._reach("end")
        manifest, result = f"snapshots/host-{host}.json", f"result-{host}"
        self.cloud.hold = Hold(
            lambda request: mentions(request, manifest) and mentions(request, result), acts_first=False
        )
        (self.arena.stage / f"gate-end-{host}").unlink()
        self._held()
