"""Measures the trainer on a machine with one NVIDIA GPU. Each case prints its results as lines of JSON.

    python -m benchmarks.trainer_gpu speed|eager|compiled|resume [CONFIG] [key=value ...]
    python -m benchmarks.trainer_gpu attention|float32

`eager` and `compiled` train the same model with transformers, in TORCH_PYTHON if that is set.
"""

import argparse
import contextlib
import io
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from training import arguments, attention, fit, hardware, sharding
from training.config import Config
from training.data import dataset
from training.hf.architecture import KEYS
from training.train import train

Results = Iterator[dict[str, Any]]
DEFAULTS = "data.train=python-docs data.tokenizer=bytes steps=8 log.every=1 eval.batches=1 sample.tokens=0"
ATTENTION_CASES = (  # context, heads, kv_heads, head_dim, window
    (2048, 8, 2, 128, None),
    (2048, 8, 2, 128, 200),
    (1024, 9, 3, 64, None),
    (512, 4, 4, 64, 7),
    (64, 4, 2, 24, None),
)


def run_here(words: list[str]) -> tuple[Config, list[dict[str, float]], str]:
    """Trains in this process, and returns the config, the logged steps and what was printed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        config = arguments.parse([*words, f"output_dir={folder}"])
        train(config)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return config, [json.loads(line) for line in lines], printed.getvalue()


def speed(words: list[str]) -> Results:
    config, (first, *later), printed = run_here(words)
    device = jax.devices()[0]
    config = dataset.fit_vocabulary(config, dataset.choose_tokenizer(config, {}))
    config = config.replace({"compute": hardware.choose_compute(config, device)})
    memory = device.memory_stats() or {}
    yield {
        "device": device.device_kind,
        "tokens_per_second": statistics.median(record["tokens_per_second"] for record in later),
        "mfu": statistics.median(record.get("mfu", 0) for record in later),
        "first_step_seconds": config.batch * config.context / first["tokens_per_second"],
        "save_pause_seconds": [float(seconds) for seconds in re.findall(r"paused for ([\d.]+) s", printed)],
        "peak_gib": memory.get("peak_bytes_in_use", 0) / 2**30,
        "usable_gib": memory.get("bytes_limit", 0) / 2**30,
        "fit_gib": sum(fit.estimate(config, sharding.make_mesh(config).abstract_mesh).values()) / 2**30,
    }


def peer(words: list[str], flags: list[str]) -> Results:
    config = arguments.parse(words)
    config = dataset.fit_vocabulary(config, dataset.choose_tokenizer(config, {}))
    model = {theirs: getattr(config.model, ours) for ours, theirs in KEYS.items()}
    command = [os.environ.get("TORCH_PYTHON", sys.executable), str(Path(__file__).with_name("trainer_torch.py"))]
    command += [json.dumps(model), f"--batch={config.batch}", f"--context={config.context}", f"--steps={config.steps}"]
    command += [f"--microbatch={config.compute.microbatch or config.batch}", *flags]
    yield json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def attempt(words: list[str], folder: str, stop_at: int | None = None) -> int:
    """Runs `python -m training`, and sends it SIGTERM once it has logged the step `stop_at`."""
    command = [sys.executable, "-m", "training", *words, f"output_dir={folder}"]
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # so that the runs can share the GPU
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith(f"step {stop_at}/"):
                process.send_signal(signal.SIGTERM)
    return process.returncode


def resume(words: list[str]) -> Results:
    """Two unbroken runs, and one that is stopped and resumed. Every process compiles for itself."""

    def run(stop_at: int | None) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            codes = [attempt(words, folder, stop_at)] if stop_at else []
            resumed_from = [int(path.name) for path in Path(folder).glob("checkpoints/[0-9]*")]
            codes.append(attempt(words, folder))
            result = json.loads(Path(folder, "result.json").read_text())
        return {"exit_codes": codes, "resumed_from": max(resumed_from, default=None)} | result

    with ThreadPoolExecutor() as pool:
        yield from pool.map(run, (None, None, 2))


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def attention_errors(context: int, heads: int, kv_heads: int, head_dim: int, window: int | None) -> dict[str, float]:
    """On four rows: one document, several, several and then padding, and padding alone."""
    random = np.random.default_rng(0)
    q, k, v, upstream = (random.normal(size=(4, context, n, head_dim)) for n in (heads, kv_heads, kv_heads, heads))
    arrays = [x.astype(jnp.bfloat16) for x in (q / head_dim**0.5, k, v, upstream)]
    segments = 1 + np.cumsum(random.random((4, context)) < 6 / context, axis=1, dtype=np.int32)
    segments[0], segments[2, -context // 3 :], segments[3] = 1, 0, 0

    def reference(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
        distance = jnp.arange(context)[:, None] - jnp.arange(context)
        seen = (distance >= 0) & (distance < (window or context)) & (segments[:, :, None] == segments[:, None])
        k, v = (x.repeat(heads // kv_heads, axis=2) for x in (k, v))
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest"), where=seen[:, None])
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest")

    def both_ways(function: Callable[..., jax.Array], dtype: Any) -> tuple[jax.Array, ...]:
        def run(segments: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
            out, backward = jax.vjp(partial(function, segments=segments), *arrays[:3])
            return out, *backward(arrays[3])

        return jax.jit(run)(segments, *(x.astype(dtype) for x in arrays))

    ours = both_ways(partial(attention.cudnn, kernel=attention.Kernel("cudnn", window)), jnp.bfloat16)
    errors = map(relative_error, ours, both_ways(reference, jnp.float32))
    return dict(zip(("output", "dq", "dk", "dv"), errors, strict=True))


def cudnn_against_float32(_: list[str]) -> Results:
    for case in ATTENTION_CASES:
        yield {"case": case, "errors": attention_errors(*case)}


def float32_against_cpu(_: list[str]) -> Results:
    """The largest relative difference in the loss and the gradient's norm, over five steps of `demo`."""

    def run(platform: str) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "training", "demo", *DEFAULTS.split(), "steps=5", "compute.dtype=float32"]
            env = os.environ | {"JAX_PLATFORMS": platform}
            subprocess.run([*command, f"output_dir={folder}"], env=env, stdout=subprocess.DEVNULL, check=True)
            records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return np.array([(record["loss"], record["grad_norm"]) for record in records])

    yield dict(zip(("loss", "grad_norm"), abs(run("cuda") / run("cpu") - 1).max(axis=0).tolist(), strict=True))


def main() -> None:
    cases: dict[str, Callable[[list[str]], Results]] = {
        "speed": speed,
        "eager": partial(peer, flags=[]),
        "compiled": partial(peer, flags=["--compile"]),
        "resume": resume,
        "attention": cudnn_against_float32,
        "float32": float32_against_cpu,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("config", nargs="?", default="125m")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args()
    for result in cases[options.case]([options.config, *DEFAULTS.split(), *options.settings]):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
