"""How long machines take to come from one queue and from a race: the real `Race`, in simulated queues.

python -m benchmarks.races
"""

import logging
import math
import random
import statistics
from collections.abc import Callable

from benchmarks import measure
from launcher.machines.interface import Guard
from launcher.machines.race import Race
from tests.simulation.actors import Actor, Stage
from tests.simulation.line import PLACES, Entrant, racing
from tests.simulation.world import HOUR, START, World
from tests.support import samples

TRIALS, MEAN_WAIT, CREATE = 300, HOUR, 300.0
type Waits = Callable[[random.Random], Callable[[], float]]  # for a trial, what draws each request's wait in line


def independent(rng: random.Random) -> Callable[[], float]:
    return lambda: rng.expovariate(1 / MEAN_WAIT)


def long_tailed(rng: random.Random) -> Callable[[], float]:
    return lambda: rng.lognormvariate(math.log(MEAN_WAIT) - 1.5**2 / 2, 1.5)


def half_shared(rng: random.Random) -> Callable[[], float]:
    shortage = rng.expovariate(2 / MEAN_WAIT)
    return lambda: shortage + rng.expovariate(2 / MEAN_WAIT)


MODELS: dict[str, Waits] = {
    "Independent and exponential": independent,
    "Independent and log-normal, with sigma 1.5": long_tailed,
    "Half of the mean is a shortage that all share": half_shared,
}


def seconds_to_machines(candidates: int, waits: Waits, seed: int) -> float:
    rng = random.Random(seed)
    world = World(racing(samples.cluster(), PLACES[:candidates]), rng, {}, START)
    world.timers.clear()  # no job runs, and the process that waits stays alive
    world.line.clear()
    world.line.wait = waits(rng)

    def wait(actor: Actor) -> None:
        entrants = [Entrant(actor, each) for each in world.line.places]
        Race(entrants, actor.bucket, 7 * 24 * HOUR, Guard(lambda: None, lambda _: None), actor).run()

    stage = Stage(world)
    stage.spawn(START, Actor(stage, wait, times={"create": (CREATE, CREATE)}))
    stage.play()
    return world.now - START


def main() -> None:
    logging.disable()
    rows = []
    for name, waits in MODELS.items():
        one, four = ([seconds_to_machines(count, waits, seed) / 60 for seed in range(TRIALS)] for count in (1, 4))
        cells = [f"{statistics.mean(it):.0f}, {statistics.quantiles(it, n=10)[-1]:.0f}" for it in (one, four)]
        rows.append([name, *cells, f"{statistics.mean(one) / statistics.mean(four):.1f} times"])
    title = f"Minutes until the machines run, over {TRIALS} trials: the mean, and the 90th percentile"
    measure.print_table(title, ["Waits in line", "One queue", "Four candidates", "Sooner, in the mean"], rows)


if __name__ == "__main__":
    main()
