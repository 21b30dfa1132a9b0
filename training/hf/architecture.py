"""Translates between a Hugging Face config.json and our Model, refusing whatever we would compute differently."""

import re
from typing import Any

from pydantic import ValidationError

from training.config import Config, Model, RopeScaling
from training.errors import UserError
from training.hf.repository import Repository

FAMILIES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}
KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
# Options that change the computation, and the one value of each that model.py implements.
REQUIRED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "quantization_config": None,
    "auto_map": None,
}


def adopt(config: Config) -> Config:
    """The config with the architecture of `config.pretrained`."""
    source = Repository(config.pretrained).json("config.json")
    if source is None:
        raise UserError(f"{config.pretrained} has no config.json, so it is not a Hugging Face model.")
    model = to_model(source, config.context, config.pretrained)
    for key in sorted(config.model.model_fields_set):
        if getattr(config.model, key) != getattr(model, key):
            raise UserError(
                f"model.{key} is {getattr(config.model, key)}, but {config.pretrained} has {getattr(model, key)}. "
                "Leave the model section out, as the finetune and lora configs do."
            )
    return config.model_copy(update={"model": model})


def to_model(source: dict[str, Any], context: int, name: str) -> Model:
    def refuse(key: str, value: Any, supported: str) -> UserError:
        return UserError(f"{name} has {key}={value!r}, which this trainer does not implement. It supports {supported}.")

    family = source.get("model_type")
    if family not in FAMILIES:
        raise refuse("model_type", family, " and ".join(FAMILIES))
    if (source.get("architectures") or [FAMILIES[family]]) != [FAMILIES[family]]:
        raise refuse("architectures", source["architectures"], FAMILIES[family])
    rope = source.get("rope_scaling") or source.get("rope_parameters") or {}
    for key, value in REQUIRED.items():
        if (source | rope).get(key) not in (value, None):
            raise refuse(key, (source | rope)[key], f"only {value!r}")
    window = source.get("sliding_window", 4096 if family == "mistral" else None)
    if window and window < context:
        raise refuse("sliding_window", window, f"this model up to context={window}")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise refuse("rope_type", rope_type, "default and llama3")
    if context > source.get("max_position_embeddings", context):
        raise UserError(f"context is {context}, but {name} has only {source['max_position_embeddings']} positions.")

    try:
        heads = source["num_attention_heads"]
        defaults = {  # those of transformers
            "num_key_value_heads": 8 if family == "mistral" else heads,
            "head_dim": source["hidden_size"] // heads,
            "tie_word_embeddings": False,
            "rms_norm_eps": 1e-6,
        }
        values = defaults | {key: value for key, value in source.items() if value is not None}
        scaling = RopeScaling(**{key: rope[key] for key in RopeScaling.model_fields}) if rope_type == "llama3" else None
        theta = rope.get("rope_theta") or values.get("rope_theta", 10_000.0)
        return Model(**{ours: values[theirs] for ours, theirs in KEYS.items()}, rope_theta=theta, rope_scaling=scaling)
    except (KeyError, TypeError, ValidationError) as error:
        raise UserError(f"config.json of {name} lacks a value or has a bad one: {error}") from None


def from_model(model: Model, context: int) -> dict[str, Any]:
    """In the spelling that transformers 4 and 5 both read."""
    return {theirs: getattr(model, ours) for ours, theirs in KEYS.items()} | {
        "model_type": "llama",
        "architectures": [FAMILIES["llama"]],
        "hidden_act": "silu",
        "max_position_embeddings": context,
        "rope_theta": model.rope_theta,
        "rope_scaling": model.rope_scaling and model.rope_scaling.model_dump() | {"rope_type": "llama3"},
    }


def tensor_name(ours: str) -> str:
    """layers.0.q_proj.weight is model.layers.0.self_attn.q_proj.weight."""
    name = re.sub(r"\.([qkvo]_proj)", r".self_attn.\1", ours)
    name = re.sub(r"\.((gate|up|down)_proj)", r".mlp.\1", name)
    return name if name.startswith("lm_head") else f"model.{name}"
