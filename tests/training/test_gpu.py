"""The trainer on a real NVIDIA GPU. The suite keeps JAX on the CPU, so each test starts processes of its own."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.training.helpers import chat, records

ROOT = Path(__file__).parents[2]
HAS_GPU = Path("/dev/nvidiactl").exists() and find_spec("jax_plugins")
pytestmark = [pytest.mark.e2e, pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU and the extra `cuda`")]


def run(*words: str, **variables: str) -> subprocess.CompletedProcess[str]:
    env = os.environ | {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables
    return subprocess.run([sys.executable, "-m", *words], cwd=ROOT, env=env, capture_output=True, text=True)


def succeed(*words: str) -> str:
    done = run(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def measure(*words: str) -> list[dict]:
    printed = succeed("benchmarks.trainer_gpu", *words)
    print(printed)
    return [json.loads(line) for line in printed.splitlines()]


def test_cudnn_matches_float32_attention_forward_and_backward() -> None:
    results = measure("attention")
    assert results and all(error < 1e-2 for result in results for error in result["errors"].values())


def test_float32_is_as_exact_as_on_the_cpu() -> None:
    [errors] = measure("float32")
    assert errors["loss"] < 2e-6 and errors["grad_norm"] < 1e-5


def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one() -> None:
    results = measure("resume", "demo", "steps=300", "context=1024", "model.head_dim=64", "compute.microbatch=8")
    assert [result["exit_codes"] for result in results] == [[0], [0], [143, 0]]
    assert len({result["params_sha256"] for result in results}) == 1


def test_muon_trains_a_model_with_windows_and_lora_tunes_it_on_packed_chats(tmp_path: Path) -> None:
    base, tuned, chats = tmp_path / "base", tmp_path / "tuned", tmp_path / "chats.jsonl"
    gemma = "model.family=gemma3 model.window=16 model.full_layers=[1] optimizer.name=muon export.dir=model"
    printed = succeed("training", "demo", *gemma.split(), f"output_dir={base}")
    assert "muon" in printed and "sample:\n  > The " in printed

    chats.write_text("".join(chat("q" * (number % 9 + 1), "ab" * (number % 7 + 1)) for number in range(900)))
    words = [f"pretrained={base}/model", f"data.train={chats}", "context=128", "steps=60", "optimizer.lr=3e-3"]
    succeed("training", "lora", *words, f"output_dir={tuned}")
    for folder in (base, tuned):
        assert records(folder)[-1]["eval_loss"] < 0.6 * records(folder)[0]["loss"]


def test_running_out_of_memory_gives_advice_and_no_traceback(tmp_path: Path) -> None:
    words = ["demo", "batch=64", "context=2048", "model.layers=64", "eval.batches=1", f"output_dir={tmp_path}"]
    done = run("training", *words, XLA_CLIENT_MEM_FRACTION="0.05")
    assert done.returncode == 1 and "Lower compute.microbatch" in done.stderr and "Traceback" not in done.stderr
