"""What makes a run the same run: a resumed one must match its checkpoint in all of it."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp

from training import hosts
from training.config import Config, flatten
from training.data.rows import Dataset
from training.errors import UserError
from training.step import Weights

FIXED = ("model.", "lora.", "batch", "context", "seed", "data.", "pretrained")  # these refuse to change
NOTED = ("steps", "optimizer.", "compute.dtype")  # these may change, but the result then differs


def describe(config: Config, dataset: Dataset, frozen: Weights) -> dict[str, Any]:
    """Data and frozen weights count by content, because their paths may differ from host to host."""
    settings = flatten(config.model_dump(mode="json", exclude={"data", "pretrained"}))
    index = dataset.train.corpus.index
    return {key: value for key, value in settings.items() if key.startswith(FIXED + NOTED)} | {
        "data.tokenizer": f"{dataset.tokenizer.sha256:.12}",
        "data.train": f"{index.tokens} tokens with SHA-256 {index.sha256:.12}",
        "data.holdout": None if config.data.eval else config.data.holdout,
        "pretrained": f"weights with checksum {int(_checksum(frozen)):08x}" if frozen else config.pretrained or None,
    }


def compare(saved: dict[str, Any], now: dict[str, Any], where: str) -> list[str]:
    """Refuses what cannot change, and returns a line for each change that is allowed."""
    changes = {key: _change(key, now.get(key), saved.get(key)) for key in now | saved if now.get(key) != saved.get(key)}
    if refused := [line for key, line in changes.items() if key.startswith(FIXED)]:
        raise UserError(
            f"This config does not fit the checkpoint {where}:\n  " + "\n  ".join(refused) + "\n"
            "Restore the settings, or start a new run under another name or checkpoint.dir."
        )
    return list(changes.values())


def _change(key: str, now: Any, saved: Any) -> str:
    if key == "data.holdout" and None in (now, saved):  # how a checkpoint says that data.eval was set
        change = "set, but was not" if now is None else "not set, but was"
        return f"data.eval is {change}, which changes how much of data.train is trained on"
    return f"{key} is {now}, but was {saved}"


def sha256(weights: Weights) -> str:
    """Gathers one array at a time, so it needs little memory and is the same for any mesh."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(hosts.gather(weights[name]).tobytes())
    return digest.hexdigest()


@jax.jit
def _checksum(weights: Weights) -> jax.Array:
    """Integer sums wrap around, so unlike sums of floats they don't depend on the mesh."""
    total = jnp.uint32(0)
    for name in sorted(weights):
        total = total * 31 + jax.lax.bitcast_convert_type(weights[name].astype(jnp.float32), jnp.uint32).sum()
    return total
