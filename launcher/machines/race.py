"""Waiting in line for machines in several places at once. The first to be granted wins, and the rest are cancelled.

The winner is named in the bucket, by an object that is created only if absent. The process that waits writes it, or
else the first host to boot. The cloud's check reads it, and so cancels the losers even if that process is dead.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple, Protocol

from launcher.bucket.base import Bucket
from launcher.cluster import Cluster
from launcher.common.clock import Clock
from launcher.common.errors import LauncherError, NoCapacity, Released, Unavailable, bookkeeping
from launcher.common.progress import log
from launcher.common.records import Record, encode
from launcher.common.units import duration
from launcher.google.errors import error_type
from launcher.host.layout import LeaseKeys
from launcher.machines.interface import Guard
from launcher.machines.zones import no_zone

# Seconds. In a short wait, the first three shrink with it.
HEAD_START = 30.0  # for the preferred accelerator, so that it wins wherever it is free
FILE_AGAIN = 60.0  # until a request that was turned down for want of capacity is filed again
LONGEST_PAUSE = 15.0  # between looks
PROVISIONING_TIME = 2 * 3600.0  # that granted capacity may take to become machines
PARTIAL_TIME = 600.0  # that granted slices, which bill, may wait for the others
REPORT_EVERY = 60.0
DELETED = "The request was deleted while it waited."


class Stage(IntEnum):
    ABSENT = 0
    ENDED = 1  # it will never give machines again, and holds quota until it is deleted
    WAITING = 2
    PARTIAL = 3  # some of its slices are granted, and others wait
    GRANTED = 4  # its machines are being made or repaired
    READY = 5


class Standing(NamedTuple):
    stage: Stage
    word: str = "gone"  # Google's
    cause: str = ""  # why it has ended or waits, where Google says


class Entrant(Protocol):
    """The request for one candidate. Every call can be repeated."""

    cluster: Cluster

    def standing(self) -> Standing: ...
    def submit(self) -> None: ...
    def ask_to_cancel(self) -> bool:
        """Whether Google has taken the cancellation on. It refuses while it makes the machines."""

    def cancel(self) -> None:
        """Return once nothing of it is left, or raise."""


class Winner(Record, frozen=True, kw_only=True):
    place: str  # empty where the wait was called off, so that every request loses
    settled: bool = False  # no loser is left


def call_off(bucket: Bucket, cluster: Cluster) -> None:
    """End the lease's race, whichever process waits in it."""
    bucket.write(LeaseKeys(cluster.lease.id).winner, encode(Winner(place="")))


class Race:
    def __init__(
        self, entrants: Sequence[Entrant], bucket: Bucket, seconds: float, guard: Guard, clock: Clock | None = None
    ) -> None:
        """`entrants` are in order of preference. They wait for `seconds`, or until the lease's deadline."""
        self.entrants, self.bucket, self.guard, self.clock = entrants, bucket, guard, clock or Clock()
        first, self.began = entrants[0].cluster, self.clock.now()
        self.key = LeaseKeys(first.lease.id).winner
        self.limit = min(seconds, (first.lease.deadline or math.inf) - self.began)
        self.standings = dict.fromkeys(entrants, Standing(Stage.ABSENT))
        self.filed: set[Entrant] = set()
        self.refusals: dict[Entrant, str] = {}
        # When each is to be filed. One that is turned down for good is never due again.
        late = self.began + min(HEAD_START, self.limit / 10)
        self.due = {each: self.began if each.cluster.accelerator == first.accelerator else late for each in entrants}
        self.shown = ("", -math.inf)

    def run(self) -> Entrant:
        """The winner, once its machines run. After an error, no request is left unless Google gave no answer."""
        for entrant in self.entrants:
            try:
                self.standings[entrant] = entrant.standing()
            except Unavailable:
                raise
            except LauncherError as error:  # such as a zone that is closed to the project
                self._drop(entrant, error.reason or str(error))
        if not self._granted():
            self.bucket.delete(self.key)
        try:
            while not self._becomes_ready(winner := self._await_grant()):
                log.info("%s was granted, but did not come up. The wait goes on.", _name(winner))
                self.guard.check()
                self._turn_down(winner, self.standings[winner].cause or "Insufficient capacity")
                self.filed.clear()
                self.bucket.delete(self.key)
        except Unavailable:
            raise
        except LauncherError:
            self._cancel_all()
            raise
        return winner

    def _granted(self) -> list[Entrant]:
        """The furthest along first."""
        granted = [each for each in self.entrants if self.standings[each].stage > Stage.WAITING]
        return sorted(granted, key=lambda each: -self.standings[each].stage)

    def _await_grant(self) -> Entrant:
        pause = 0.1
        while not self._granted():
            if self._winner() == "":
                raise Released("The wait for machines was called off.")
            for entrant in self.entrants:
                with suppress(Unavailable):
                    self._keep_in_line(entrant)
            if not self.filed and min(self.due.values()) == math.inf:
                raise no_zone({(it.cluster.accelerator, it.cluster.zone): why for it, why in self.refusals.items()})
            pause = self._look_again([each for each in self.entrants if self.due[each] < math.inf], pause)
            if self.clock.now() - self.began >= self.limit and not self._granted():
                self._time_out_unless_granted()
        return self._choose()

    def _keep_in_line(self, entrant: Entrant) -> None:
        stage, _, cause = self.standings[entrant]
        if stage is Stage.WAITING:
            self.filed.add(entrant)
        elif entrant in self.filed:
            self._turn_down(entrant, cause or (DELETED if stage is Stage.ABSENT else "Insufficient capacity"))
        elif stage is Stage.ENDED or self.clock.now() >= self.due[entrant]:
            self.guard.check()
            entrant.cancel()
            if self.clock.now() >= self.due[entrant]:
                self._file(entrant)

    def _file(self, entrant: Entrant) -> None:
        try:
            entrant.submit()
        except Unavailable:
            raise
        except LauncherError as error:
            self._turn_down(entrant, error.reason or str(error))
        else:
            self.filed.add(entrant)
            self.standings[entrant] = Standing(Stage.WAITING, "filed")

    def _turn_down(self, entrant: Entrant, reason: str) -> None:
        """A request that lacked only capacity is filed again. Any other leaves the race."""
        entrant.cancel()
        self.filed.discard(entrant)
        self.standings[entrant], self.refusals[entrant] = Standing(Stage.ABSENT), reason
        if error_type(reason) is NoCapacity:
            self.due[entrant] = self.clock.now() + min(FILE_AGAIN, self.limit / 10)
        else:
            self._drop(entrant, reason)

    def _drop(self, entrant: Entrant, reason: str) -> None:
        """That ends the head start, too."""
        self.due[entrant], self.refusals[entrant] = math.inf, reason
        self.due |= {each: self.began for each in self.entrants if each not in self.refusals}
        log.info("%s is out of the race: %s", _name(entrant), reason)

    def _winner(self) -> str | None:
        with suppress(Unavailable):
            return winner.place if (winner := self.bucket.load(self.key, Winner)) else None
        return None

    def _choose(self) -> Entrant:
        """A host that has booted may have claimed the win first."""
        best = self._granted()[0]
        with suppress(Unavailable):
            if not self.bucket.create(self.key, claim := encode(Winner(place=best.cluster.place))):
                place = self._winner()
                self._look([each for each in self.entrants if each.cluster.place == place])
                if named := [each for each in self._granted() if each.cluster.place == place]:
                    return named[0]
                self.bucket.write(self.key, claim)
        return best

    def _becomes_ready(self, winner: Entrant) -> bool:
        """Meanwhile the losers are cancelled. Any that Google has yet to let go is left to the cloud's check."""
        losers, granted, pause = [each for each in self.entrants if each is not winner], self.clock.now(), 0.1
        with bookkeeping("record which machines were granted"):
            self.guard.announce(winner.cluster)
        while True:
            losers = [each for each in losers if not (each.ask_to_cancel() and _is_absent(each))]
            stage = self.standings[winner].stage
            patience = PROVISIONING_TIME if stage is Stage.GRANTED else PARTIAL_TIME
            if stage is Stage.READY:
                with bookkeeping("record the end of the race"):
                    self.bucket.write(self.key, encode(Winner(place=winner.cluster.place, settled=not losers)))
                return True
            if stage <= Stage.WAITING or self.clock.now() - granted > patience:
                self._look([each for each in self.entrants if each is not winner])
                return False
            pause = self._look_again([winner], pause)

    def _look(self, entrants: Sequence[Entrant]) -> str:
        """Where they stand, in words. No answer leaves a standing as it was."""
        lines = []
        for entrant in entrants:
            try:
                standing = self.standings[entrant] = entrant.standing()
                words = standing.word + (f" ({standing.cause})" if standing.cause else "")
                if standing.stage is Stage.ABSENT and entrant not in self.filed:
                    words = "turned down" if entrant in self.refusals else "next in turn"
            except LauncherError as error:
                words = f"no answer ({error})"
            lines.append(f"{_name(entrant)}: {words}")
        return "; ".join(lines)

    def _look_again(self, entrants: Sequence[Entrant], pause: float) -> float:
        """Returns the next pause."""
        self.clock.sleep(pause)
        with suppress(Unavailable):
            self.guard.check()
        words, waited = self._look(entrants), self.clock.now() - self.began
        if (words != self.shown[0] or waited - self.shown[1] >= REPORT_EVERY) and waited > 0:
            log.info("Waiting for %s, %s of at most %s", words, duration(waited), duration(max(self.limit, 0)))
            self.shown = (words, waited)
        return min(1.5 * pause, LONGEST_PAUSE, max(self.limit / 20, 0.1))

    def _time_out_unless_granted(self) -> None:
        """Only fresh answers count: while this computer slept, another watcher may have won and started a job."""
        self.guard.check()
        self.standings |= {each: each.standing() for each in self.entrants if self.due[each] < math.inf}
        if self._granted():
            return
        zones = ", ".join(dict.fromkeys(each.cluster.zone for each in self.entrants))
        causes = [*(standing.cause for standing in self.standings.values()), *self.refusals.values()]
        said = "".join(f"\n  Google said: {cause}" for cause in dict.fromkeys(filter(None, causes)))
        raise NoCapacity(
            f"In {duration(self.clock.now() - self.began)}, no capacity came free in {zones}. Nothing waits in line "
            f"any more. Try again, add zones or accelerators, or raise queueHours.{said}"
        )

    def _cancel_all(self) -> None:
        for entrant in self.entrants:
            entrant.ask_to_cancel()
        for entrant in self.entrants:
            with bookkeeping(f"cancel the request for {_name(entrant)}"):
                entrant.cancel()


def _is_absent(entrant: Entrant) -> bool:
    with suppress(LauncherError):
        return entrant.standing().stage is Stage.ABSENT
    return False


def _name(entrant: Entrant) -> str:
    return f"{entrant.cluster.accelerator} in {entrant.cluster.zone}"
