"""Google's queues for a stack whose candidates race. The real `Race` waits in them."""

import random
from dataclasses import dataclass

from msgspec.structs import replace

from launcher.cluster import Candidate, Cluster, MachineState, Observed
from launcher.common.errors import NoCapacity
from launcher.common.records import encode
from launcher.host.layout import LeaseKeys
from launcher.machines.race import Stage, Standing, Winner
from tests.support import samples

PLACES = (("v6e-16", "a", 1.0), ("v6e-16", "b", 1.0), ("v5p-32", "a", 1.5), ("v5e-16", "c", 0.5))  # and price factors


def with_a_way(cluster, seed):
    """Of the TPUs, a quarter race, and another quarter have two slices."""
    way = random.Random(f"way {seed}").randrange(4) if cluster.kind == "tpu" else None
    if way == 1:
        return replace(cluster, slices=2, hosts=samples.cluster(hosts=4).hosts)
    return racing(cluster, PLACES) if way == 0 else cluster


def racing(cluster, places):
    candidates = tuple(
        Candidate(
            accelerator=accelerator, zone=zone, price=replace(cluster.price, hourly=factor * cluster.price.hourly)
        )
        for accelerator, zone, factor in places
    )
    return _as(replace(cluster, queued=True, candidates=candidates), candidates[0])


def _as(cluster, candidate):
    return replace(cluster, accelerator=candidate.accelerator, zone=candidate.zone, price=candidate.price)


@dataclass
class Request:
    cluster: Cluster
    granted: float
    ready: float


class Line:
    """The world's one machine is that of `seated`. Any other request whose machines run is a loser, and bills too."""

    def __init__(self, world):
        self.world, cluster = world, world.cluster
        self.key, self.places = LeaseKeys(cluster.lease.id).winner, [_as(cluster, it) for it in cluster.candidates]
        self.seated = Request(cluster, 0, 0)
        self.requests = {cluster.place: self.seated}
        self.wait = lambda: world.rng.choice([0, 0, 1, 1, 1]) * world.rng.expovariate(1 / 900)  # many are ties
        self.longest_loss = 0.0  # seconds for which a loser's machines ran

    def file(self, cluster, takes):
        world = self.world
        if cluster.place in self.requests:
            return  # Google answers that it exists
        granted = world.now + self.wait()
        request = self.requests[cluster.place] = Request(cluster, granted, granted + takes)

        def boot():
            if self.requests.get(cluster.place) is request:
                world.bucket.create(self.key, encode(Winner(place=cluster.place)))
                self._seat()

        world.at(request.ready, boot)

    def _seat(self):
        world, winner = self.world, self.world.bucket.load(self.key, Winner)
        request = self.requests.get(winner.place if winner else None)
        if request and request.ready <= world.now and not self.seated:
            self.seated, world.cluster = request, request.cluster
            world.create(0)

    def standing(self, place):
        self._seat()
        request, now = self.requests.get(place), self.world.now
        if request is None:
            return Standing(Stage.ABSENT)
        if request is self.seated:
            stages = {MachineState.READY: Stage.READY, MachineState.PENDING: Stage.GRANTED}
            return Standing(stages.get(self.world.observed().state, Stage.ENDED), "seated")
        return Standing(Stage.WAITING if now < request.granted else Stage.GRANTED, "in line")

    def observed(self, place):
        if self.seated and self.seated.cluster.place == place:
            return self.world.observed()
        return Observed(state=MachineState.PENDING if place in self.requests else MachineState.MISSING, has_times=False)

    def cancel(self, place, waits=False):
        """Google refuses while it makes the machines, unless the caller `waits` for that."""
        request, now = self.requests.get(place), self.world.now
        if request and request.granted <= now < request.ready and not waits:
            return False
        if self.requests.pop(place, None) and request is not self.seated:
            self.longest_loss = max(self.longest_loss, now - request.ready)
        elif request:
            self.seated = None
            self.world.remove_machine()
        return True

    def clear(self):
        for place in list(self.requests):
            self.cancel(place, waits=True)

    def check(self):
        """What the cloud does once a minute."""
        if (winner := self.world.bucket.load(self.key, Winner)) and not winner.settled:
            for place in [place for place in self.requests if place != winner.place]:
                self.cancel(place)


class Entrant:
    def __init__(self, actor, cluster):
        self.actor, self.cluster, self.line = actor, cluster, actor.world.line

    def standing(self):
        self.actor.request("api")
        return self.line.standing(self.cluster.place)

    def submit(self):
        actor = self.actor
        actor.request("api")
        if (refusal := actor.world.refusal()) and isinstance(refusal, NoCapacity):
            refusal.reason = "Insufficient capacity"
        if refusal:
            raise refusal
        self.line.file(self.cluster, actor.rng.uniform(*actor.times["create"]))

    def ask_to_cancel(self):
        self.actor.sleep(0.05)
        return not self.actor.world.is_out("api") and self.line.cancel(self.cluster.place)

    def cancel(self):
        self.actor.request("api")
        while not self.line.cancel(self.cluster.place):
            self.actor.sleep(5)
