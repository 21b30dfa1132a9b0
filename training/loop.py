"""The training loop: steps, evaluation, saves, and stopping together on SIGTERM."""

import math
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from training import hardware, hosts
from training.cadence import Cadence
from training.checkpoint import Checkpoints
from training.config import Config
from training.data import batches
from training.data.rows import Dataset
from training.errors import RunFailed, UserError
from training.metrics import Metrics, Record
from training.step import State, Steps, Weights


@dataclass
class Run:
    config: Config
    mesh: Mesh
    dataset: Dataset
    steps: Steps
    frozen: Weights
    checkpoints: Checkpoints
    metrics: Metrics
    identity: dict[str, Any]

    def evaluate(self, params: Weights) -> float:
        """The mean loss per target on held-out data."""
        loss, targets = self._held_out_sums(params, self.config.eval.batches)
        if not targets:
            raise UserError(f"No held-out answer begins within context={self.config.context} tokens. Raise context.")
        return loss / targets

    def require_sound(self, step: int, params: Weights) -> None:
        """A step's own loss comes before its update, so it says nothing of the weights that it leaves."""
        loss, _ = self._held_out_sums(params, 1)
        self.require_finite(step, eval_loss=loss, weight_norm=float(self.steps.norm(params)))

    def _held_out_sums(self, params: Weights, most_batches: int | None) -> tuple[float, int]:
        held_out = batches.held_out(self.dataset.held_out, self.config, self.mesh, most_batches)
        sums = [self.steps.evaluate(params, self.frozen, batch) for batch in held_out]
        return sum(float(loss) for loss, _ in sums), sum(int(count) for _, count in sums)

    def require_finite(self, step: int, **values: float) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                self.checkpoints.wait()
                latest = self.checkpoints.latest()
                kept = f"The checkpoint of step {latest} is intact" if latest else "Nothing was saved"
                raise RunFailed(f"{name} is {value} at step {step}. {kept}. Try a lower optimizer.lr.")


def run_steps(run: Run, state: State, done: int) -> tuple[State, bool]:
    """Trains from step `done + 1` on. Returns the state, which is saved, and whether the last step was reached."""
    config, checkpoints = run.config, run.checkpoints
    ballot, cadence = hosts.Ballot(run.mesh), Cadence(config.checkpoint)
    reporter, notice = Reporter(run, done), Notice()
    previous = None

    stream = batches.training(run.dataset.train, config, run.mesh, done)
    for step, batch in _profiled(enumerate(stream, done + 1), config):
        # Only process 0's clock counts, and it waits for a slow write rather than queue another behind it.
        due = jax.process_index() == 0 and cadence.due(step) and bool(config.checkpoint.every or not checkpoints.busy())
        outcome = ballot.cast(notice.received, due)
        state, stats = run.steps.train(state, run.frozen, batch)
        notice.listen()  # until the first step is compiled there is nothing to save, and SIGTERM just ends us

        # The devices have this step queued, so reading the last one's numbers never leaves them idle.
        if previous:
            reporter.report(*previous)
        previous = (step, stats)
        stop, save = outcome()
        last = step == config.steps
        evaluate = last or step % config.eval.every == 0
        if not (stop or save or evaluate):
            continue

        reporter.report(step, stats, state.params if evaluate else None)
        previous = None
        if stop or save or last:
            with cadence.saving():
                run.require_sound(step, state.params)
                checkpoints.save(step, state, {"identity": run.identity, "history": run.metrics.history})
            chosen = "" if stop or last or config.checkpoint.every else f"; next in {cadence.interval:.0f} s"
            hosts.say(f"saving step {step}: training paused for {cadence.save_seconds:.2f} s{chosen}")
        if stop and not last:
            checkpoints.wait()
            hosts.say(f"stopped by SIGTERM; the checkpoint of step {step} is complete")
            return state, False
        reporter.restart_clock(step)
    checkpoints.wait()
    return state, True


class Notice:
    """Whether SIGTERM has reached this host."""

    def __init__(self) -> None:
        self.received = self._listening = False

    def listen(self) -> None:
        if not self._listening:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "received", True))
            signal.siginterrupt(signal.SIGTERM, False)  # native code may not expect EINTR
            self._listening = True


class Reporter:
    """Checks every step's numbers, and records those of the steps that are logged."""

    def __init__(self, run: Run, done: int) -> None:
        self._run, self._first = run, done + 1
        self._peak = hardware.peak_flops(run.config, jax.devices()[0])
        self.restart_clock(done)

    def restart_clock(self, step: int) -> None:
        self._since_step, self._since = step, time.monotonic()

    def report(self, step: int, stats: dict[str, jax.Array], params_to_evaluate: Weights | None = None) -> None:
        run, config = self._run, self._run.config
        record: Record = {"step": step} | {name: float(value) for name, value in jax.device_get(stats).items()}
        run.require_finite(step, loss=record["loss"], grad_norm=record["grad_norm"])
        if params_to_evaluate is not None or step == 1 or step % config.log.every == 0:
            run.checkpoints.check()
            tokens = (step - self._since_step) * config.batch * config.context
            speed = tokens / (time.monotonic() - self._since)
            record["tokens_per_second"] = speed
            if self._peak:
                record["mfu"] = speed * hardware.flops_per_token(config) / (self._peak * run.mesh.size)
            if params_to_evaluate is not None:
                record["eval_loss"] = run.evaluate(params_to_evaluate)
                run.require_finite(step, eval_loss=record["eval_loss"])
            run.metrics.add(record)
            self.restart_clock(step)
        elif step == self._first:  # it includes compiling
            self.restart_clock(step)


def _profiled[T](steps: Iterator[tuple[int, T]], config: Config) -> Iterator[tuple[int, T]]:
    """Traces the steps in the profiler's window, on every host."""
    start = config.profile.start
    window = range(start, start + config.profile.steps) if start else range(0)
    tracing = False
    try:
        for step, item in steps:
            if tracing != (step in window):
                jax.block_until_ready(jax.live_arrays())  # so that the trace holds whole steps
                if tracing:
                    jax.profiler.stop_trace()
                else:
                    jax.profiler.start_trace(f"{config.output_dir}/profile")
                tracing = not tracing
            yield step, item
    finally:
        if tracing:
            jax.profiler.stop_trace()
