"""Machines that keep no disk, and so are deleted and asked for anew: all TPUs, and flex-start GPU VMs.

They consist of parts, each of which Google makes and takes by itself: a queued request, or else one for each slice.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from launcher.bucket import open_bucket
from launcher.cluster import Cluster, MachineState, Observed
from launcher.common import clock, naming
from launcher.common.errors import LauncherError, Unavailable, bookkeeping
from launcher.common.progress import log, phase
from launcher.cost import metering
from launcher.google import api
from launcher.google.api import Json
from launcher.google.errors import explained
from launcher.host.limits import save_before
from launcher.machines import inventory, lifecycle, race, requests
from launcher.machines.canceller import Canceller
from launcher.machines.cloud import CloudMachines, cloud_machines
from launcher.machines.config import ComputeConfig
from launcher.machines.found import Found
from launcher.machines.interface import Guard, Move
from launcher.machines.inventory import in_parallel
from launcher.machines.race import Race, Stage, Standing
from launcher.machines.requests import Request, Requests

CREATE_TIMEOUT = 40 * 60.0  # seconds for machines that were granted; a large pod takes longest
ANSWER_TIMEOUT = 10 * 60.0  # seconds for Google to grant or refuse what is not meant to wait in line
# Where the slices differ, the first of these that any is in counts for all.
PRECEDENCE = [MachineState[name] for name in ("UNKNOWN", "PREEMPTED", "MISSING", "STOPPED", "PENDING", "READY")]


class DisposableMachines(CloudMachines):
    @abstractmethod
    def parts(self) -> list[str]:
        """Their paths."""

    @abstractmethod
    def submit(self, part: str, request: Json, metadata: Mapping[str, str]) -> None:
        """Ask for a part that is absent."""

    @abstractmethod
    def standing(self, part: str) -> Standing: ...

    def labels_for(self, config: ComputeConfig) -> dict[str, str]:
        return self.labels | ({naming.RUN_SECONDS_LABEL: str(config.run_seconds)} if config.flex_start else {})

    def standings(self) -> dict[str, Standing]:
        return dict(zip(self.parts(), in_parallel(self.standing, self.parts()), strict=True))

    def found(self, parts: Sequence[str]) -> list[Found]:
        """Those of the parts that exist."""
        found = [item for item in in_parallel(inventory.look_up, parts) if item]
        if stranger := next((item for item in found if item.owner != self.cluster.owner), None):
            raise LauncherError(f"{stranger.path} exists and is not this stack's. Rename the stack, or remove that.")
        return found

    def of_lease(self, parts: Sequence[str]) -> list[Found]:
        """A later lease's have the same names."""
        return [item for item in self.found(parts) if item.lease == self.cluster.lease.id]

    def create(self, request: Json, metadata: Mapping[str, str]) -> None:
        """Parts that live are kept. After a failure, none is left waiting, since it could start to bill later."""
        standings = self.standings()
        lacking = [part for part, standing in standings.items() if standing.stage <= Stage.ENDED]
        inventory.delete(self.found([part for part in lacking if standings[part].stage is Stage.ENDED]))
        with Canceller() as canceller:
            try:
                in_parallel(lambda part: self.submit(part, request, metadata), lacking)
                self._await_parts(canceller)
            except Unavailable:  # the canceller sees to those that wait, once Google answers again
                canceller.add_unseen(*lacking)
                raise
            except LauncherError:
                with bookkeeping("cancel what still waits"):
                    waiting = [part for part, now in self.standings().items() if now.stage is Stage.WAITING]
                    inventory.delete(self.found(waiting))
                raise
            canceller.forget(*self.parts())

    def _await_parts(self, canceller: Canceller) -> None:
        doing = f"create {self.cluster.accelerator} in {self.cluster.zone}"
        for waited in api.rounds(CREATE_TIMEOUT):
            standings = self.standings()
            stage, word, cause = min(standings.values())
            if stage is Stage.READY:
                return
            if stage <= Stage.ENDED or (stage is Stage.WAITING and (cause or waited > ANSWER_TIMEOUT)):
                raise explained(doing, cause or f"Insufficient capacity: it is {word}")
            waiting = [part for part, standing in standings.items() if standing.stage is Stage.WAITING]
            canceller.forget(*standings.keys() - waiting)
            for item in self.found(waiting):
                canceller.add(item)
        raise explained(doing, f"Insufficient capacity: it is still {word}")

    def replace(self, guard: Guard, move: Move | None) -> Cluster:
        """What is on its way up, as after a watcher died in mid-replacement, is awaited and not made twice.

        Slices that live are kept while the lost ones are replaced. With `move` they are given up, as they bill.
        """
        stored = self.stored_requests()
        order = sorted(stored.preferring(self.cluster), key=lambda each: each.cluster.place != self.cluster.place)
        zones = [each.cluster.zone for each in order]
        found = {item.place for item in self.find(zones) if item.lease == self.cluster.lease.id and item.is_machine}
        for request in (each for each in order if each.cluster.place in found):
            machines = _disposable(request.cluster)
            stages = {standing.stage for standing in machines.standings().values()}
            is_whole = min(stages) > Stage.ENDED
            if max(stages) > Stage.WAITING and not (self.cluster.queued if is_whole else move):
                with phase("Waiting for the machines" if is_whole else "Replacing the lost slices"):
                    self.create_from(stored, request, guard)
                return _let_in(stored, request)
            if max(stages) > Stage.WAITING and not is_whole:
                log.info("The lost slices did not come back, so the others are given up too.")
                guard.check()
                self.clear(zones=zones)
        made = self._wait_in_line(stored, guard) if self.cluster.queued else self.create_anywhere(stored, guard)
        return _let_in(stored, next(each for each in order if each.cluster.place == made.place))

    def _wait_in_line(self, stored: Requests, guard: Guard) -> Cluster:
        order, lease = stored.preferring(self.cluster), self.cluster.lease
        parts = {part for each in order for part in _disposable(each.cluster).parts()}
        guard.check()
        self.require_limits(stored)
        self.clear(
            lambda found: [
                it for it in found if not it.is_kept_disk and (it.lease != lease.id or not it.is_among(parts))
            ],
            [each.cluster.zone for each in order],
        )
        guard.announce(self.cluster if stored.of(self.cluster) else order[0].cluster)
        with Canceller() as canceller:

            def check() -> None:
                try:
                    guard.check()
                except LauncherError:
                    raise
                except Exception:  # another watcher has taken over, and with it the requests
                    canceller.forget(*parts)
                    raise

            entrants = [_Entrant(each, self.metadata_for(stored, each), canceller) for each in order]
            seconds, bucket = order[0].body["queue_seconds"], open_bucket(self.cluster.store)
            try:
                winner = Race(entrants, bucket, seconds, Guard(check, guard.announce)).run().cluster
            except Unavailable:
                (canceller.forget if guard.tries_again else canceller.add_unseen)(*parts)
                raise
            canceller.forget(*_disposable(winner).parts())
        return winner

    def discard(self) -> None:
        inventory.delete(self.find())

    def stop_waiting(self, for_good: bool = True) -> None:
        """What has been granted is left alone, since a job may run on it."""
        stored = requests.load(self.cluster)
        places = [_disposable(each.cluster) for each in stored.zones] if stored else []
        stages = {
            part: it.stage for each in in_parallel(DisposableMachines.standings, places) for part, it in each.items()
        }
        if for_good and self.cluster.queued and stages and max(stages.values()) <= Stage.WAITING:
            race.call_off(open_bucket(self.cluster.store), self.cluster)
        unused = (Stage.WAITING, Stage.ENDED) if self.cluster.queued else (Stage.WAITING,)
        inventory.delete(self.of_lease([part for part, stage in stages.items() if stage in unused]))


def _disposable(cluster: Cluster) -> DisposableMachines:
    machines = cloud_machines(cluster)
    assert isinstance(machines, DisposableMachines)
    return machines


def _let_in(stored: Requests, request: Request) -> Cluster:
    """A group's VMs start with the metadata of their template, and a request with that of whoever filed it."""
    with bookkeeping("add this computer's SSH key to the new machines"):
        cloud_machines(request.cluster).apply_metadata(stored, request)
    return request.cluster


class _Entrant:
    def __init__(self, request: Request, metadata: Mapping[str, str], canceller: Canceller) -> None:
        self.cluster, self.body, self.metadata, self.canceller = request.cluster, request.body, metadata, canceller
        self.machines, self.was_partial = _disposable(request.cluster), False

    def standing(self) -> Standing:
        standings = self.machines.standings()
        least, most = min(standings.values()), max(standings.values())
        new = [part for part, it in standings.items() if it.stage > Stage.ENDED and part not in self.canceller.requests]
        for item in self.machines.found(new) if least.stage < Stage.READY else ():
            self.canceller.add(item)
        if least.stage is Stage.ABSENT and most.stage > Stage.ABSENT:
            return Standing(Stage.ENDED, least.word, least.cause or most.cause)
        if least.stage is not Stage.WAITING or most.stage is Stage.WAITING:
            return least
        self.was_partial, share = True, sum(each.stage is Stage.READY for each in standings.values()) / len(standings)
        with bookkeeping("record what the machines cost"):
            if share:
                metering.note(open_bucket(self.cluster.store), self.cluster, clock.now(), share, "started")
        return Standing(Stage.PARTIAL, f"some slices are granted, and others are {least.word}", least.cause)

    def submit(self) -> None:
        in_parallel(lambda part: self.machines.submit(part, self.body, self.metadata), self.machines.parts())

    def ask_to_cancel(self) -> bool:
        try:
            left = [it for it in self.machines.of_lease(self.machines.parts()) if not inventory.ask_to_delete(it)]
        except LauncherError:
            return False
        self.canceller.forget(*set(self.machines.parts()) - {item.path for item in left})
        for item in left:
            self.canceller.add(item, has_lost=True)
        return not left

    def cancel(self) -> None:
        inventory.delete(self.machines.of_lease(self.machines.parts()))
        self.canceller.forget(*self.machines.parts())
        if self.was_partial:
            self.was_partial = False
            lifecycle.end_billing(self.cluster, "replaced")


def save_at(labels: Mapping[str, str], started: float) -> float | None:
    """When a job must start to save on a flex-start machine that began to run then."""
    seconds = labels.get(naming.RUN_SECONDS_LABEL)
    return save_before(started, started + int(seconds)) if seconds and started else None


def joined(cluster: Cluster, slices: Sequence[Observed]) -> Observed:
    """The slices as one set of machines. One that is missing beside others has been lost."""
    states, details, size = {each.state for each in slices}, [each.detail for each in slices], cluster.hosts_per_slice
    state = min(states, key=PRECEDENCE.index)
    hosts = [
        host
        for number, each in enumerate(slices)
        for host in (each.hosts or cluster.hosts[number * size : (number + 1) * size])
    ]
    return Observed(
        state=MachineState.PREEMPTED if state is MachineState.MISSING and len(states) > 1 else state,
        detail=details[0] if len(set(details)) == 1 else ", ".join(f"slice {i} {it}" for i, it in enumerate(details)),
        generation="+".join(filter(None, (each.generation for each in slices))),
        hosts=tuple(replace(it, index=i) for i, it in enumerate(hosts)) if any(each.hosts for each in slices) else (),
        billing=sum(each.billing for each in slices) / len(slices),
        has_times=False,
        save_at=min(filter(None, (each.save_at for each in slices)), default=None),
    )
