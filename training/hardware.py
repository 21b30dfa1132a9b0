"""Each kind of device: its number format, its attention kernel, its compiler flags, its speed and memory."""

import ctypes
import os
import platform
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from training.config import Compute, Config
from training.errors import UserError


@dataclass(frozen=True)
class Chip:
    """One JAX device. TPU v2 and v3 show each of a chip's two cores as one."""

    device_kind: str  # how JAX's name for it starts
    tflops: float | None  # dense bfloat16
    memory_gib: float


# By the name that starts a stack's `accelerator`. For a device, the first match counts.
CHIPS = {
    "v2": Chip("TPU v2", 22.5, 8),
    "v3": Chip("TPU v3", 61.5, 16),
    "v4": Chip("TPU v4", 275, 32),
    "v5litepod": Chip("TPU v5 lite", 197, 16),
    "v5e": Chip("TPU v5e", 197, 16),
    "v5p": Chip("TPU v5", 459, 95),
    "v6e": Chip("TPU v6", 918, 32),
    "t4": Chip("Tesla T4", None, 15),
    "l40": Chip("NVIDIA L40", None, 45),
    "l4": Chip("NVIDIA L4", 121, 22),
    "a100": Chip("NVIDIA A100", 312, 40),
    "a100-80": Chip("NVIDIA A100", 312, 80),
    "h100": Chip("NVIDIA H100 80GB HBM3", 989, 80),
    "h200": Chip("NVIDIA H200", 989, 140),
}

# The flags that MaxText's recipes for dense models give each generation. They overlap collectives with matmuls.
_ASYNC_GATHER = ("xla_enable_async_all_gather=true",)
_OVERLAP = (
    *_ASYNC_GATHER,
    "xla_tpu_overlap_compute_collective_tc=true",
    "xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "xla_tpu_data_parallel_opt_different_sized_ops=true",
)
_FUSION = (
    "xla_tpu_enable_async_collective_fusion=true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps=true",
)
LIBTPU_FLAGS = {
    "v4": _ASYNC_GATHER,
    "v5e": (*_OVERLAP, *_FUSION),
    "v5p": _OVERLAP,  # MaxText reports that libtpu refuses the fusion flags here
    "v6e": (
        *_OVERLAP,
        *_FUSION,
        "xla_tpu_scoped_vmem_limit_kib=98304",  # room for splash attention's blocks of 2048
        "xla_tpu_use_minor_sharding_for_major_trivial_input=true",
        "xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1",
    ),
}


def set_libtpu_flags() -> None:
    """libtpu reads its flags as it loads, before JAX can name a device, so the generation comes from the PCI bus."""
    from jax._src.hardware_utils import num_available_tpu_chips_and_device_id

    _, generation = num_available_tpu_chips_and_device_id()
    if generation is not None:
        given = os.environ.get("LIBTPU_INIT_ARGS", "").split()
        taken = {flag.lstrip("-").partition("=")[0] for flag in given}
        ours = [f"--{flag}" for flag in LIBTPU_FLAGS.get(generation.name, ()) if flag.partition("=")[0] not in taken]
        os.environ["LIBTPU_INIT_ARGS"] = " ".join([*ours, *given])


def make_gpu_deterministic() -> None:
    """XLA reads its flags before JAX can name a device, so a GPU's plugin is the sign. The user's flags stand."""
    given = os.environ.get("XLA_FLAGS", "")
    if find_spec("jax_plugins") and "xla_gpu_deterministic_ops" not in given:
        os.environ["XLA_FLAGS"] = f"--xla_gpu_deterministic_ops=true {given}"


def keep_float32_exact(compute: Compute, device: Any) -> None:
    """By default a recent GPU multiplies float32 as TF32, which has 10 bits of mantissa. The user's choice stands."""
    import jax

    if device.platform == "gpu" and compute.dtype == "float32" and not jax.config.jax_default_matmul_precision:
        jax.config.update("jax_default_matmul_precision", "highest")


def peak_flops(config: Config, device: Any) -> float | None:
    known = next((chip.tflops for chip in CHIPS.values() if device.device_kind.startswith(chip.device_kind)), None)
    tflops = config.log.peak_tflops or known
    return tflops * 1e12 if tflops else None


def flops(config: Config, tokens: float, pairs: float) -> float:
    """Matmul work of the forward and backward pass, for so many tokens and pairs of them that attention scores."""
    m = config.model
    block = m.width * (2 * (m.heads + m.kv_heads) * m.head_dim + 3 * m.mlp_width)
    weights = m.layers * block + m.vocab * m.width
    per_weight = 4 if config.lora.rank else 6  # frozen weights need no gradient
    return per_weight * weights * tokens + 12 * m.heads * m.head_dim * pairs


def choose_compute(config: Config, device: Any) -> Compute:
    """Replaces each `auto` with what suits the device, and refuses a kernel that cannot run on it."""
    wanted, head_dim = config.compute, config.model.head_dim
    ampere = device.platform == "gpu" and float(device.compute_capability) >= 8
    dtype = wanted.dtype
    if dtype == "auto":
        dtype = "bfloat16" if ampere or device.platform == "tpu" else "float32"

    recent_tpu = device.platform == "tpu" and not device.device_kind.startswith(("TPU v2", "TPU v3"))
    cudnn_shape = config.context % 64 == 0 and head_dim % 8 == 0 and head_dim <= 128
    fits = {
        "splash": recent_tpu and config.context % 128 == 0 and head_dim % 64 == 0,
        "cudnn": ampere and dtype == "bfloat16" and cudnn_shape and not config.model.attention_cap,
        "xla": True,
    }
    needs = {
        "splash": "a TPU v4 or later, a context that is a multiple of 128 and a head_dim that is one of 64",
        "cudnn": "an Ampere GPU or later, bfloat16, a context that is a multiple of 64, a head_dim of 8, 16 ... 128 "
        "and no attention_cap",
    }
    attention = next(name for name in fits if fits[name]) if wanted.attention == "auto" else wanted.attention
    if not fits[attention]:
        raise UserError(f"compute.attention={attention} needs {needs[attention]}. Use compute.attention=auto.")
    roomy = device.device_kind.startswith("TPU v6") and wanted.tpu_flags
    block = wanted.splash_block or (2048 if roomy else 512)
    # On a CPU a loop copies every layer's activations, which costs more than compiling a few layers does.
    scan = (device.platform != "cpu" or config.model.layers > 8) if wanted.scan is None else wanted.scan
    return wanted.model_copy(update={"dtype": dtype, "attention": attention, "splash_block": block, "scan": scan})


def tune_for_cpu() -> None:
    """For when the CPU does the training. This must run before JAX starts its threads."""
    if os.environ.get("JAX_PLATFORMS") != "cpu" and (find_spec("libtpu") or find_spec("jax_plugins")):
        return
    os.environ["XLA_FLAGS"] = f"--xla_cpu_prefer_vector_width=512 {os.environ.get('XLA_FLAGS', '')}"
    # glibc returns each step's scratch memory to the kernel, and faulting it in again takes a sixth of a step.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for option, value in ((arena_max, 1), (mmap_max, 0), (trim_threshold, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
