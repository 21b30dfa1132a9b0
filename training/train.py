"""A run from top to bottom: read the data, join the hosts, start or resume, train, verify, export."""

import math
from pathlib import Path

import jax
from jax.sharding import Mesh

from training import hardware, hosts, identity, sharding
from training.checkpoint import Checkpoints
from training.config import Config
from training.data import rows
from training.data.rows import Dataset
from training.errors import RunFailed, UserError, explained
from training.hf import architecture, export, weights
from training.loop import Run, run_steps
from training.metrics import Metrics
from training.sample import prompt_tokens, sample
from training.step import State, Steps, Weights


def train(config: Config) -> bool:
    """Returns True when the run is finished, and False when it has saved and stopped on SIGTERM."""
    with explained(f"create {config.output_dir}"):
        Path(config.output_dir).mkdir(parents=True, exist_ok=True)
    with explained("read the model or the data"):
        config = architecture.adopt(config) if config.pretrained else config
        dataset = rows.load(config)
    config = _fit_vocabulary(config, dataset.tokenizer.size)
    if config.sample.tokens:
        prompt_tokens(config, dataset)  # a prompt that is refused should not wait for the last step

    jax.config.update("jax_disable_most_optimizations", not config.compute.optimize)
    hosts.connect()
    config = config.model_copy(update={"compute": hardware.choose_compute(config, jax.local_devices()[0])})
    mesh = sharding.make_mesh(config)
    checkpoints = Checkpoints(config.checkpoint.dir, config.checkpoint.keep)
    with jax.set_mesh(mesh):
        steps = Steps(config, mesh)
        _introduce(config, steps, dataset, mesh)
        frozen = weights.load(config, steps.abstract_base, as_stored=True) if config.lora.rank else {}
        who = identity.describe(config, dataset, frozen)

        if done := checkpoints.latest() or 0:
            notes = checkpoints.notes(done)
            for change in identity.compare(notes["identity"], who, f"{checkpoints.folder}/{done}"):
                hosts.say(f"note: {change}")
            if done > config.steps:
                raise UserError(f"steps is {config.steps}, but {checkpoints.folder} is at step {done}. Raise steps.")
            state, history = checkpoints.restore(done, steps.abstract_state), notes["history"]
            hosts.say(f"resumed from step {done}")
        elif config.pretrained and not frozen:
            state, history = steps.init(weights.load(config, steps.abstract_base, as_stored=False)), []
        else:
            state, history = steps.init(), []

        run = Run(config, mesh, dataset, steps, frozen, checkpoints, Metrics(config, history), who)
        try:
            run.require_sound(done, state.params)  # also compiles now what a save under notice has no time to
            if not done:
                hosts.say(f"eval before training: loss {run.evaluate(state.params):.4f}")
            state, finished = run_steps(run, state, done)
            if finished:
                _finish(run, state)
        finally:
            run.metrics.close()
    hosts.barrier("run ended")
    hosts.leave(patience=60)
    return finished


def _finish(run: Run, state: State) -> None:
    """Proves that the last checkpoint holds the trained model, and only then writes the result."""
    config = run.config

    def measure(params: Weights) -> tuple[float, str]:
        return run.evaluate(params), identity.sha256(params)

    trained = measure(state.params)
    for array in jax.tree.leaves(state):
        array.delete()  # two copies may not fit
    params = run.checkpoints.restore(config.steps, run.steps.abstract_state).params
    loss, digest = measure(params)
    # A GPU may add in another order each time, so only the weights must match to the bit.
    if digest != trained[1] or not math.isclose(loss, trained[0], rel_tol=1e-4):
        raise RunFailed(
            f"The checkpoint of step {config.steps} is not the trained model: it gives eval loss {loss} and "
            f"SHA-256 {digest:.12}, against {trained[0]} and {trained[1]:.12} before saving."
        )
    hosts.say(f"reloaded the checkpoint of step {config.steps}: same weights, eval loss {loss:.4f}")

    if config.export.dir:
        with explained(f"export to {config.export.dir}"):
            export.write(config, params | run.frozen, run.dataset.tokenizer)
        hosts.say(f"exported to {config.export.dir}")
    if config.sample.tokens:
        text = sample(run.steps, params | run.frozen, run.dataset, run.mesh)
        printable = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
        hosts.say("sample:\n" + "\n".join(f"  > {line}" for line in printable))
    run.metrics.write_result({"step": config.steps, "eval_loss": loss, "params_sha256": digest})


def _fit_vocabulary(config: Config, needed: int) -> Config:
    vocab = config.model.vocab or math.ceil(needed / 128) * 128
    if vocab < needed:
        raise UserError(f"model.vocab is {vocab}, but the tokenizer has {needed} tokens. Check data.tokenizer.")
    return config.model_copy(update={"model": config.model.model_copy(update={"vocab": vocab})})


def _introduce(config: Config, steps: Steps, dataset: Dataset, mesh: Mesh) -> None:
    total, trained = (sum(w.size for w in part.values()) for part in (steps.abstract_base, steps.abstract_state.params))
    layout, compute = sharding.BatchLayout.fit(config, mesh), config.compute
    hosts.say(
        f"model: {total:,} parameters{f', {trained:,} in adapters' if config.lora.rank else ''}, "
        f"{compute.dtype}, {compute.attention} attention\n"
        f"devices: {mesh.size} x {jax.devices()[0].device_kind} on {jax.process_count()} host(s), as "
        f"{' x '.join(f'{size} {axis}' for axis, size in mesh.shape.items())}\n"
        f"data: {len(dataset.train):,} rows of {config.context} tokens and {len(dataset.held_out):,} held out; "
        f"{config.steps * config.batch / len(dataset.train):.2f} epochs"
    )
    if layout.padding:
        hosts.say(
            f"note: {layout.padding} rows of each step are padding; batch={config.batch + layout.padding} fills them"
        )
    if cut := dataset.train.too_long():
        hosts.say(f"warning: {cut:,} conversations are longer than context={config.context}, and lose their end")
