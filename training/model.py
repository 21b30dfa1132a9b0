"""A Llama-style decoder. Weights have Hugging Face's names and (outputs, inputs) layout."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from training.attention import attend
from training.config import Compute, Lora, Model
from training.matmul import project
from training.sharding import by_rows

Rotation = tuple[jax.Array, jax.Array]


def is_adapter(name: str) -> bool:
    """Whether the weight of this dotted name belongs to LoRA, and not to the base."""
    return name.endswith((".lora_a", ".lora_b"))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, std: float, rngs: nnx.Rngs, lora: Lora | None = None) -> None:
        self.weight = nnx.Param(std * jax.random.normal(rngs.params(), (outputs, inputs)))
        self.lora_scale = lora.scale if lora else 0.0
        if lora:
            self.lora_a = nnx.LoRAParam(inputs**-0.5 * jax.random.normal(rngs.params(), (lora.rank, inputs)))
            self.lora_b = nnx.LoRAParam(jnp.zeros((outputs, lora.rank)))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight[...])
        if self.lora_scale:
            y += project(project(x, self.lora_a[...]) * self.lora_scale, self.lora_b[...])
        return y


class RMSNorm(nnx.Module):
    def __init__(self, model: Model) -> None:
        self.weight = nnx.Param(jnp.ones(model.width))
        self.eps = model.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.weight[...]).astype(x.dtype)


def rotation(model: Model, length: int) -> Rotation:
    """Cosines and sines of the rotary embedding, as (positions, 1, head_dim / 2)."""
    frequency = model.rope_theta ** -(np.arange(0, model.head_dim, 2) / model.head_dim)
    if scaling := model.rope_scaling:  # slow the long waves down, keep the short ones, and blend in between
        turns = scaling.original_max_position_embeddings * frequency / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
        frequency *= kept + (1 - kept) / scaling.factor
    angle = np.arange(length)[:, None, None] * frequency
    return jnp.asarray(np.cos(angle), jnp.float32), jnp.asarray(np.sin(angle), jnp.float32)


def rotate(x: jax.Array, by: Rotation) -> jax.Array:
    (cos, sin), (a, b) = by, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, model: Model, lora: Lora, rngs: nnx.Rngs) -> None:
        def linear(name: str, inputs: int, outputs: int, gain: float = 1.0) -> Linear:
            adapter = lora if lora.rank and name in lora.targets else None
            return Linear(inputs, outputs, gain * (3 * inputs) ** -0.5, rngs, adapter)

        residual = (2 * model.layers) ** -0.5  # keeps the stream's variance independent of depth
        self.head_dim = model.head_dim
        self.input_layernorm = RMSNorm(model)
        self.q_proj = linear("q_proj", model.width, model.heads * model.head_dim)
        self.k_proj = linear("k_proj", model.width, model.kv_heads * model.head_dim)
        self.v_proj = linear("v_proj", model.width, model.kv_heads * model.head_dim)
        self.o_proj = linear("o_proj", model.heads * model.head_dim, model.width, residual)
        self.post_attention_layernorm = RMSNorm(model)
        self.gate_proj = linear("gate_proj", model.width, model.mlp_width)
        self.up_proj = linear("up_proj", model.width, model.mlp_width)
        self.down_proj = linear("down_proj", model.mlp_width, model.width, residual)

    def __call__(self, x: jax.Array, by: Rotation, kernel: str) -> jax.Array:
        h = self.input_layernorm(x)
        q, k, v = (
            by_rows(layer(h).reshape(*x.shape[:2], -1, self.head_dim), None, "tensor")
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        h = attend(rotate(q, by), rotate(k, by), v, kernel)
        x = by_rows(x + self.o_proj(h.reshape(*x.shape[:2], -1)))
        h = self.post_attention_layernorm(x)
        return by_rows(x + self.down_proj(jax.nn.silu(self.gate_proj(h)) * self.up_proj(h)))


class Decoder(nnx.Module):
    def __init__(self, model: Model, lora: Lora, rngs: nnx.Rngs) -> None:
        self.shape = nnx.static(model)
        self.embed_tokens = Linear(model.width, model.vocab, 0.02, rngs)
        self.layers = nnx.List([Block(model, lora, rngs) for _ in range(model.layers)])
        self.norm = RMSNorm(model)
        if not model.tie_embeddings:
            self.lm_head = Linear(model.width, model.vocab, 0.02, rngs)

    @property
    def head(self) -> jax.Array:
        """The (vocab, width) matrix that turns hidden states into logits."""
        return (self.embed_tokens if self.shape.tie_embeddings else self.lm_head).weight[...]

    def __call__(self, tokens: jax.Array, compute: Compute) -> jax.Array:
        """Final hidden states. The loss applies the head itself, so that all logits never exist at once."""
        by = rotation(self.shape, tokens.shape[1])

        def run(block: Block, x: jax.Array) -> jax.Array:
            return block(x, by, compute.attention)

        if compute.remat != "none":
            matmuls = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
            run = jax.checkpoint(run, policy=matmuls if compute.remat == "matmuls" else None)
        x = by_rows(self.embed_tokens.weight[...][tokens].astype(compute.dtype))
        for block in self.layers:
            x = run(block, x)
        return self.norm(x)
