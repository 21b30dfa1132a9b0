"""The pure functions that run on the devices: initialise, take a step, evaluate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from training import sharding
from training.config import Config
from training.loss import IGNORE, summed_loss
from training.model import Decoder, is_adapter

Weights = dict[str, jax.Array]  # by dotted name, such as layers.0.q_proj.weight
Batch = tuple[jax.Array, jax.Array]  # inputs and targets, each (passes, rows, context)


class State(NamedTuple):
    """All that a step changes. With the step's number, it is all that a checkpoint needs."""

    params: Weights
    optimizer: Any


class Steps:
    """Weights come in two parts: `state.params` is trained, and `frozen` is the base under LoRA, else empty."""

    def __init__(self, config: Config, mesh: Mesh | AbstractMesh) -> None:
        self.config = config
        self.schedule = schedule(config)
        o = config.optimizer
        self._optimizer = optax.chain(
            optax.clip_by_global_norm(o.clip),
            optax.adamw(self.schedule, o.beta1, o.beta2, weight_decay=o.weight_decay, mask=_matrices),
        )
        self._graph, variables = nnx.split(nnx.eval_shape(self._new_model))
        self._paths = {_name(path): path for path, _ in nnx.to_flat_state(variables)}

        def placed(tree: Any) -> Any:
            where = sharding.of_weights(tree, mesh)
            return jax.tree.map(lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s), tree, where)

        self.abstract_state: State = placed(jax.eval_shape(self._init))
        self.abstract_base: Weights = placed({n: w for n, w in _weights(variables).items() if not is_adapter(n)})
        state, everywhere = sharding.of_weights(self.abstract_state, mesh), NamedSharding(mesh, P())
        self.init = jax.jit(self._init, out_shardings=state, donate_argnums=0)
        self.train = jax.jit(self._train, out_shardings=(state, everywhere), donate_argnums=0)
        self.evaluate = jax.jit(self._evaluate, out_shardings=everywhere)
        self.norm = jax.jit(optax.tree.norm, out_shardings=everywhere)

    def model(self, weights: Weights) -> Decoder:
        return nnx.merge(self._graph, nnx.from_flat_state({self._paths[name]: w for name, w in weights.items()}))

    def _new_model(self) -> Decoder:
        return Decoder(self.config.model, self.config.lora, nnx.Rngs(self.config.seed))

    def _init(self, params: Weights | None = None) -> State:
        if params is None:
            params = _weights(nnx.state(self._new_model(), nnx.LoRAParam if self.config.lora.rank else nnx.Param))
        return State(params, self._optimizer.init(params))

    def _loss(self, params: Weights, frozen: Weights, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        model, compute = self.model(params | frozen), self.config.compute
        return summed_loss(model(inputs, compute), model.head, targets, compute.loss_chunk)

    def _train(self, state: State, frozen: Weights, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
        # Dividing by the whole batch's count gives every target the same weight, however the passes fall.
        count = jnp.maximum((batch[1] != IGNORE).sum(), 1)

        def one_pass(part: Batch) -> tuple[jax.Array, Weights]:
            return jax.value_and_grad(lambda params: self._loss(params, frozen, *part) / count)(state.params)

        if len(batch[0]) == 1:
            loss, grads = one_pass((batch[0][0], batch[1][0]))
        else:
            zero = (jnp.zeros(()), optax.tree.zeros_like(state.params))
            (loss, grads), _ = jax.lax.scan(lambda sums, part: (optax.tree.add(sums, one_pass(part)), ()), zero, batch)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, state.params)
        new = State(optax.apply_updates(state.params, updates), optimizer)
        _clipping, (adam, _decay, _rate) = state.optimizer  # Adam counts the steps taken before this one
        return new, {"loss": loss, "grad_norm": optax.tree.norm(grads), "lr": self.schedule(adam.count)}

    def _evaluate(self, params: Weights, frozen: Weights, batch: Batch) -> tuple[jax.Array, jax.Array]:
        losses = jax.lax.map(lambda part: self._loss(params, frozen, *part), batch)
        return losses.sum(), (batch[1] != IGNORE).sum()


def schedule(config: Config) -> optax.Schedule:
    o = config.optimizer
    warmup = min(o.warmup, config.steps - 1)
    return optax.warmup_cosine_decay_schedule(o.lr / (warmup + 1), o.lr, warmup, config.steps, o.lr * o.final_lr_ratio)


def _matrices(params: Weights) -> dict[str, bool]:
    return {name: weight.ndim == 2 for name, weight in params.items()}


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _weights(variables: nnx.State) -> Weights:
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(variables)}
