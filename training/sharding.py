"""Fits the mesh, the weights and the batch to the devices at hand."""

import math
import os
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from training.config import Config
from training.errors import UserError
from training.weights import is_matrix, is_stacked

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")  # the axes that split a batch
BATCH = P(None, ROWS)  # batches are (passes, rows, context)


def mesh_shape(config: Config, devices: int, slices: int = 1) -> tuple[int, int, int]:
    """Only the data axis spans TPU slices, as the network between them is too slow to gather weights over."""
    wanted, kv_heads = config.mesh, config.model.kv_heads
    if kv_heads % wanted.tensor:
        raise UserError(f"mesh.tensor ({wanted.tensor}) must divide model.kv_heads ({kv_heads}).")
    left = max(devices // wanted.tensor, 1)
    fsdp = wanted.fsdp or (max(left // wanted.data, 1) if wanted.data else math.gcd(left // slices, config.model.width))
    data = wanted.data or max(left // fsdp, 1)
    if data * fsdp * wanted.tensor != devices:
        raise UserError(
            f"mesh.data x mesh.fsdp x mesh.tensor is {data} x {fsdp} x {wanted.tensor}, but there are {devices} "
            "devices. Leave mesh.data and mesh.fsdp unset, and choose a mesh.tensor that divides the devices."
        )
    if data % slices:
        raise UserError(f"mesh.data is {data}, but must be a multiple of the {slices} slices. Leave mesh.fsdp unset.")
    return data, fsdp, wanted.tensor


def make_mesh(config: Config) -> Mesh:
    on_tpu = jax.default_backend() == "tpu"
    slices = int(os.environ.get("MEGASCALE_NUM_SLICES", "1"))  # which is all that tells local slices apart
    if on_tpu:
        slices = len({getattr(device, "slice_index", 0) for device in jax.devices()})
    shape = data, fsdp, tensor = mesh_shape(config, jax.device_count(), slices)
    if on_tpu and slices > 1:
        each = (data // slices, fsdp, tensor)
        devices = mesh_utils.create_hybrid_device_mesh(each, (slices, 1, 1), allow_split_physical_axes=True)
    elif on_tpu:
        devices = mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True)
    else:  # in order of host, so that the tensor axis stays within a host, and only the data axis spans slices
        devices = np.reshape(np.array(jax.devices()), shape)
    return Mesh(devices, AXES, axis_types=(AxisType.Auto,) * 3)


def of_weights(tree: Any, mesh: Mesh | AbstractMesh) -> Any:
    """A sharding for each array, chosen by its name, so Adam's moments are split like their weights."""

    def choose(path: Any, array: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if not is_matrix(name):
            return NamedSharding(mesh, P())
        *_, layer, kind = name.split(".")
        outputs, inputs = ("fsdp", "tensor") if layer in ("o_proj", "down_proj") else ("tensor", "fsdp")
        axes = {"weight": (outputs, inputs), "lora_a": (None, inputs), "lora_b": (outputs, None)}[kind]
        sizes = zip(axes, array.shape[-2:], strict=True)
        even = [axis if axis and size % mesh.shape[axis] == 0 else None for axis, size in sizes]
        return NamedSharding(mesh, P(None, *even) if is_stacked(name) else P(*even))

    return jax.tree.map_with_path(choose, tree)


def by_rows(x: jax.Array, *rest: str | None) -> jax.Array:
    """Pins an activation's layout. Otherwise XLA may split it like the weights and gather the batch."""
    return pin(x, ROWS, *rest)


def pin(x: jax.Array, *axes: str | tuple[str, ...] | None) -> jax.Array:
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    return jax.lax.with_sharding_constraint(x, P(*axes))


def row_ways(mesh: Mesh | AbstractMesh) -> int:
    """Into how many parts the devices split a batch."""
    return math.prod(mesh.shape.get(axis, 1) for axis in ROWS)


@dataclass(frozen=True)
class BatchLayout:
    """A batch as `passes` slices of `rows`. Slots past `batch` are padding that carries no loss."""

    batch: int
    passes: int
    rows: int

    @classmethod
    def fit(cls, config: Config, mesh: Mesh | AbstractMesh) -> "BatchLayout":
        ways = row_ways(mesh)
        each = math.ceil(config.batch / ways)
        passes = math.ceil(each / (config.compute.microbatch or each))
        return cls(config.batch, passes, math.ceil(each / passes) * ways)

    @property
    def padding(self) -> int:
        return self.passes * self.rows - self.batch
