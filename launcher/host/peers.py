"""The variables by which the hosts of one command find each other. `port` and the one after it must be free."""

from __future__ import annotations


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
