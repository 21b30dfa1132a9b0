"""Generates a few tokens as a sign of life. It keeps no cache, so it is not for serving."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from training.config import Config
from training.data.rows import Dataset
from training.errors import UserError
from training.loss import logits
from training.step import Steps, Weights

TEMPERATURE = 0.7
WINDOW = 256  # most tokens that the model looks back on


def prompt_tokens(config: Config, dataset: Dataset) -> list[int]:
    tokenizer, prompt = dataset.tokenizer, config.sample.prompt
    if not dataset.train.corpus.index.conversations:
        return tokenizer.start + tokenizer.encode([prompt])[0].tolist()
    try:
        text = tokenizer.template.render([{"role": "user", "content": prompt}], True, "sample.prompt")
    except UserError as error:
        raise UserError(f"{error}. To train without a sample, set sample.tokens=0.") from None
    return tokenizer.encode([text])[0].tolist()


def sample(steps: Steps, weights: Weights, dataset: Dataset, mesh: Mesh) -> str:
    config, tokenizer = steps.config, dataset.tokenizer
    window, rows = min(config.context, WINDOW), mesh.shape["data"] * mesh.shape["fsdp"]
    compute = config.compute.model_copy(update={"attention": "xla", "remat": "none"})

    def choose(weights: Weights, tokens: jax.Array, last: jax.Array, turn: jax.Array) -> jax.Array:
        model = steps.model(weights)
        hidden = model(jnp.broadcast_to(tokens, (rows, window)), compute)[0, last]
        key = jax.random.fold_in(jax.random.key(config.seed), turn)
        return jax.random.categorical(key, logits(hidden, model.head)[: tokenizer.size] / TEMPERATURE)

    next_token = jax.jit(choose, out_shardings=NamedSharding(mesh, P()))
    tokens = prompt_tokens(config, dataset)
    for turn in range(config.sample.tokens):
        recent = np.array(tokens[-window:], np.int32)
        token = int(next_token(weights, np.pad(recent, (0, window - len(recent))), len(recent) - 1, turn))
        if token in tokenizer.end:
            break
        tokens.append(token)
    return tokenizer.decode(tokens)
