"""A run from top to bottom: read the data, join the hosts, start or resume, train, verify, export."""

import math
from pathlib import Path

import jax

from training import banner, checkpoint, hardware, hosts, identity, sharding
from training.checkpoint import Checkpoints, Notes, Saved
from training.config import Config
from training.data.dataset import Dataset, fit_vocabulary, load
from training.errors import RunFailed, UserError, explained
from training.hf import architecture, export, weights
from training.loop import Run, evaluates_at, run_steps
from training.metrics import Metrics, eval_text
from training.sample import prompt_tokens, sample
from training.step import State, Steps
from training.weights import Weights


def train(config: Config) -> bool:
    """Returns True when the run is finished, and False when it has saved and stopped on SIGTERM."""
    with explained(f"create {config.output_dir}"):
        Path(config.output_dir).mkdir(parents=True, exist_ok=True)
    own = checkpoint.newest(config.checkpoint.dir)
    start = _starting_point(config, own)
    first_format = bool(own and own.notes.began_in_first_format)
    if first_format:
        config = identity.as_in_first_format(config)
    with explained("read the model or the data"):
        config = architecture.adopt(config) if config.pretrained else config
        dataset = load(config, first_format)
    config = fit_vocabulary(config, dataset.tokenizer)
    if not start:
        _refuse_bytes_by_accident(config, dataset)
    if config.sample.tokens:
        prompt_tokens(config, dataset)  # a prompt that is refused should not wait for the last step

    jax.config.update("jax_disable_most_optimizations", not config.compute.optimize)
    if config.compute.tpu_flags:
        hardware.set_libtpu_flags()
    if config.compute.deterministic:
        hardware.make_gpu_deterministic()
    hosts.connect()
    config = config.replace({"compute": hardware.choose_compute(config, jax.local_devices()[0])})
    hardware.keep_float32_exact(config.compute, jax.local_devices()[0])
    mesh = sharding.make_mesh(config)
    checkpoints = Checkpoints(config.checkpoint.dir, config.checkpoint.keep)
    with jax.set_mesh(mesh):
        frozen = weights.load(config, Steps(config, mesh).abstract_base, as_stored=True) if config.lora.rank else {}
        notes = _notes(identity.describe(config, dataset, frozen, first_format), start, resumes=bool(own))
        config = _fit_steps(config, dataset, notes, start, resumes=bool(own))
        steps, done = Steps(config, mesh), start.step if start else 0
        hosts.say(banner.describe(steps, dataset, mesh, notes))

        if start:
            for change in identity.changes(start, notes.identity).values():
                hosts.say(f"note: {change}")
            state = checkpoint.restore(start, steps.abstract_state)
            hosts.say(f"resumed from step {done}" if own else f"continuing from {start}")
        elif config.pretrained and not frozen:
            state = steps.init(weights.load(config, steps.abstract_base, as_stored=False))
        else:
            state = steps.init()

        history = list(start.notes.history) if start else []
        eval_was_due = own and evaluates_at(done, config) and history[-1]["step"] == done
        unevaluated = history.pop() if eval_was_due and "eval_loss" not in history[-1] else None
        run = Run(config, mesh, dataset, steps, frozen, checkpoints, Metrics(config, history), notes)
        try:
            run.require_sound(done, state.params)  # also compiles now what a save under notice has no time to
            if not own:
                hosts.say(f"eval before training: {eval_text(run.evaluate(state.params))}")
            elif unevaluated:  # SIGTERM came first
                run.metrics.add(unevaluated | run.evaluate(state.params))
            state, finished = run_steps(run, state, done)
            if finished:
                _finish(run, state)
        finally:
            run.metrics.close()
    hosts.barrier("run ended")
    hosts.leave(patience=60)
    return finished


def _starting_point(config: Config, own: Saved | None) -> Saved | None:
    if not config.continue_from:
        return own
    if own and own.notes.continued_from != Path(config.continue_from).name:
        raise UserError(
            f"{own.folder} holds a run that did not begin at continue_from={config.continue_from}. "
            "Give the new run another name, output_dir or checkpoint.dir."
        )
    return own or checkpoint.read(config.continue_from)


def _notes(who: identity.Identity, start: Saved | None, resumes: bool) -> Notes:
    """The notes of this run's checkpoints, once it is sure that the run can go on from `start`."""
    if not start:
        return Notes(identity=who)
    if resumes:
        identity.require_same_run(start, who)
        return start.notes.model_copy(update={"format": 2, "identity": who})
    identity.require_same_model(start, who)
    same_rows = not any(key.startswith(identity.ROWS) for key in identity.changes(start, who))
    data_start = start.notes.data_start if same_rows else start.step
    return Notes(identity=who, continued_from=str(start.step), data_start=data_start)


def _refuse_bytes_by_accident(config: Config, dataset: Dataset) -> None:
    vocab, tokenizer = config.model.vocab, dataset.tokenizer
    if vocab >= 2 * tokenizer.size and tokenizer.name == "bytes" and not config.data.tokenizer:
        raise UserError(
            f"model.vocab is {vocab:,}, but no tokenizer was named, so the text would be read as 256 byte values. "
            "Set data.tokenizer to a Hugging Face name, and give shards the same with prepare --tokenizer. "
            "To train on bytes, set model.vocab=0 or data.tokenizer=bytes."
        )


def _fit_steps(config: Config, dataset: Dataset, notes: Notes, start: Saved | None, resumes: bool) -> Config:
    if config.epochs:
        rows = sum(len(source.rows) for source in dataset.train)
        config = config.replace({"steps": notes.data_start + math.ceil(config.epochs * rows / config.batch)})
        notes.identity["steps"] = config.steps
    if start and config.steps < (start.step if resumes else start.step + 1):
        raise UserError(f"steps is {config.steps}, but {start.folder} is at step {start.step}. Raise steps.")
    return config


def _finish(run: Run, state: State) -> None:
    """Proves that the last checkpoint holds the trained model, and only then writes the result."""
    config = run.config

    def measure(params: Weights) -> tuple[dict[str, float], str]:
        return run.evaluate(params), identity.sha256(params)

    trained_losses, trained_digest = measure(state.params)
    for array in jax.tree.leaves(state):
        array.delete()  # two copies may not fit
    last = checkpoint.read(f"{run.checkpoints.folder}/{config.steps}")
    params = checkpoint.restore(last, run.steps.abstract_state).params
    losses, digest = measure(params)
    loss, trained_loss = losses["eval_loss"], trained_losses["eval_loss"]
    # A GPU may add in another order each time, so only the weights must match to the bit.
    if digest != trained_digest or not math.isclose(loss, trained_loss, rel_tol=1e-4):
        raise RunFailed(
            f"The checkpoint of step {config.steps} is not the trained model: it gives eval loss {loss} and "
            f"SHA-256 {digest:.12}, against {trained_loss} and {trained_digest:.12} before saving."
        )
    hosts.say(f"reloaded the checkpoint of step {config.steps}: same weights, eval loss {loss:.4f}")

    if config.export.dir:
        with explained(f"export to {config.export.dir}"):
            export.write(config, params | run.frozen, run.dataset.tokenizer, run.dataset.end_tokens())
        hosts.say(f"exported to {config.export.dir}")
    if config.sample.tokens:
        text = sample(run.steps, params | run.frozen, run.dataset, run.mesh)
        printable = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
        hosts.say("sample:\n" + "\n".join(f"  > {line}" for line in printable))
    run.metrics.write_result({"step": config.steps} | losses | {"params_sha256": digest})
