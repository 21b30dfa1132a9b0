"""The variables by which the hosts of one command find each other. `port` and the one after it must be free."""

from __future__ import annotations

SLICES_PORT = 8081


def for_launcher(address: str, port: int, count: int, index: int) -> dict[str, str]:
    return {
        "LAUNCHER_HOST_INDEX": str(index),
        "LAUNCHER_HOST_COUNT": str(count),
        "LAUNCHER_COORDINATOR": f"{address}:{port}",
    }


def for_torch(address: str, port: int, count: int, index: int) -> dict[str, str]:
    """torchrun takes its options from those that start with PET_."""
    plain = {"MASTER_ADDR": address, "MASTER_PORT": str(port + 1), "NNODES": str(count), "NODE_RANK": str(index)}
    return plain | {f"PET_{name}": value for name, value in plain.items()}


def for_slices(slices: tuple[str, int] | None, count: int, index: int) -> dict[str, str]:
    """What libtpu needs to join several slices. `slices` is where they meet, and their number.

    They are set anew for each start, since values from before a recovery would make it hang.
    """
    if not slices:
        return {}
    address, number = slices
    return {
        "MEGASCALE_NUM_SLICES": str(number),
        "MEGASCALE_SLICE_ID": str(index // (count // number)),
        "MEGASCALE_COORDINATOR_ADDRESS": f"{address}:{SLICES_PORT}",
        "MEGASCALE_PORT": str(SLICES_PORT),
    }
