"""Our float32 logits against transformers'. TRANSFORMERS_PYTHON names a Python that has it; .ci/trainer makes one."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from training import arguments, hardware, sharding
from training.checkpoint import Checkpoints
from training.data import tokenizer
from training.data.records import Chat
from training.hf import architecture, weights
from training.loss import logits
from training.step import Steps
from training.train import train as run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif("TRANSFORMERS_PYTHON" not in os.environ, reason="TRANSFORMERS_PYTHON is not set"),
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "What happens when a spot TPU is preempted?"},
    {"role": "assistant", "content": "It gets about 30 seconds' notice, and then its disks are gone. Voilà!"},
    {"role": "user", "content": "And my run?"},
    {"role": "assistant", "content": "It resumes from step 1,200:\n\n    python -m launcher train"},
]


def transformers(*words):
    side = Path(__file__).with_name("transformers_side.py")
    subprocess.run([os.environ["TRANSFORMERS_PYTHON"], side, *words], check=True)


def our_logits(config, tokens):
    """From the run's checkpoint if there is one, so adapters are not merged on this side."""
    config = architecture.adopt(config) if config.pretrained else config
    compute, mesh = hardware.choose_compute(config, jax.devices()[0]), sharding.make_mesh(config)
    with jax.set_mesh(mesh):
        steps, checkpoints = Steps(config, mesh), Checkpoints(config.checkpoint.dir, 1)
        arrays = weights.load(config, steps.abstract_base, as_stored=True) if config.pretrained else {}
        if checkpoints.latest():
            arrays |= checkpoints.restore(checkpoints.latest(), steps.abstract_state).params

        def forward(arrays):
            model = steps.model(arrays)
            return logits(model(np.tile(tokens, (mesh.size, 1)), compute)[0], model.head)

        return np.asarray(jax.jit(forward)(arrays))


def compare(config, model, folder, label):
    (folder / "chat.json").write_text(json.dumps(CHAT))
    transformers("logits", model, folder / "chat.json", folder / "theirs.npz")
    theirs = np.load(folder / "theirs.npz")
    [(tokens, _)] = tokenizer.load(config.pretrained or "bytes").encode_records([Chat("", CHAT)])
    assert tokens.tolist() == theirs["tokens"].tolist()
    error = np.abs(our_logits(config, tokens) - theirs["logits"]).max()
    print(f"\n{label}: logits of {len(tokens)} tokens differ by at most {error:.1e}")
    assert error < 1e-3
    return theirs["logits"]


def test_smollm2_on_import_and_after_lora_and_export(tmp_path):
    imported = arguments.parse(["finetune", f"output_dir={tmp_path}/none"])
    before = compare(imported, SMOLLM2, tmp_path, "SmolLM2 on import")

    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n" * 20)
    small = "steps=4 batch=2 context=128 optimizer.warmup=1 optimizer.lr=1e-3 sample.tokens=0 compute.remat=none"
    small += " checkpoint.every=4"
    config = arguments.parse(["lora", f"data.train={tmp_path}/chats.jsonl", f"output_dir={tmp_path}", *small.split()])
    assert run(config)
    after = compare(config, tmp_path / "model", tmp_path, "SmolLM2 after LoRA and export")
    assert np.abs(after - before).max() > 1


def test_a_model_trained_from_scratch_on_bytes(tmp_path):
    words = ["tiny", "model.vocab=256", "model.tie_embeddings=false", "export.dir=model", f"output_dir={tmp_path}"]
    assert run(arguments.parse(words))
    compare(arguments.parse(words), tmp_path / "model", tmp_path, "from scratch")


LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "kind",
    [
        {"model_type": "llama", "rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        {"model_type": "mistral", "head_dim": 32},
    ],
    ids=lambda kind: kind["model_type"],
)
def test_the_rest_of_the_family(tmp_path, kind):
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 256}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    (tmp_path / "config.json").write_text(json.dumps(kind | shape))
    transformers("random", tmp_path / "config.json", tmp_path / "model")
    for name, data in tokenizer.Bytes().files().items():
        (tmp_path / "model" / name).write_bytes(data)
    config = arguments.parse(["finetune", f"pretrained={tmp_path}/model", f"output_dir={tmp_path}/out"])
    compare(config, tmp_path / "model", tmp_path, f"a random {kind['model_type']}")
