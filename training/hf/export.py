"""Writes a model that transformers loads, with any adapters merged in."""

import json
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from training import hosts
from training.config import Config
from training.data.tokenizer import Tokenizer
from training.hf.architecture import from_model, tensor_name
from training.hf.repository import Repository
from training.model import is_adapter
from training.step import Weights
from training.storage import locate

SHARD_BYTES = 2 << 30  # also bounds a host's memory


def write(config: Config, weights: Weights, tokenizer: Tokenizer, shard_bytes: int = SHARD_BYTES) -> None:
    """All hosts gather the weights together, and host 0 writes them."""
    fs, root = locate(config.export.dir)
    dtype, writes = jnp.dtype(config.export.dtype), hosts.index() == 0

    def put(name: str, data: bytes) -> None:
        if writes:
            fs.pipe_file(f"{root}/{name}", data)

    description = _description(config, tokenizer)
    # Nothing loads without config.json, so it goes first and comes last. transformers would prefer an
    # earlier export's model.safetensors to our index.
    for stale in ("config.json", "model.safetensors"):
        if writes and fs.exists(f"{root}/{stale}"):
            fs.rm(f"{root}/{stale}")
    sizes = {name: weight.size * dtype.itemsize for name, weight in sorted(weights.items()) if not is_adapter(name)}
    shards = _group(sizes, shard_bytes)
    where: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {tensor_name(name): _merged(name, weights, config).astype(dtype) for name in names}
        if writes:
            put(file, safetensors.numpy.save(tensors, metadata={"format": "pt"}))
        where |= dict.fromkeys(tensors, file)
    put("model.safetensors.index.json", _json({"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}))
    for name, data in (tokenizer.files() | description).items():
        put(name, data)


def _merged(name: str, weights: Weights, config: Config) -> np.ndarray:
    weight, layer = hosts.gather(weights[name]).astype(np.float32), name.removesuffix(".weight")
    if f"{layer}.lora_a" in weights:
        a, b = hosts.gather(weights[f"{layer}.lora_a"]), hosts.gather(weights[f"{layer}.lora_b"])
        weight += config.lora.scale * (b @ a)
    return weight


def _group(sizes: dict[str, int], limit: int) -> list[list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups


def _description(config: Config, tokenizer: Tokenizer) -> dict[str, bytes]:
    files = {}
    if config.pretrained:
        source = Repository(config.pretrained)
        settings = source.json("config.json") or {}
        if generation := source.read("generation_config.json"):
            files["generation_config.json"] = generation
    else:
        special = {"bos_token_id": next(iter(tokenizer.start), None), "eos_token_id": tokenizer.end[0]}
        settings = from_model(config.model, config.context) | special
    return files | {"config.json": _json(settings | dict.fromkeys(("dtype", "torch_dtype"), config.export.dtype))}


def _json(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode()
