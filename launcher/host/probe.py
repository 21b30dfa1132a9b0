"""The check behind `verify`. It runs as a script in the project's environment, on all hosts at once."""

import importlib
import json
import os
import sys


def main(coordinator: str, count: int, index: int) -> None:
    jax = importlib.import_module("jax")  # the launcher itself never needs JAX
    if count > 1:
        bind = coordinator if coordinator.startswith("127.") else None
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=bind,
            initialization_timeout=120,
        )
    ones = jax.numpy.ones(jax.local_device_count())
    total = jax.pmap(lambda one: jax.lax.psum(one, "devices"), axis_name="devices")(ones)
    own = jax.numpy.full(jax.local_device_count(), int(os.environ.get("MEGASCALE_SLICE_ID", "0")))
    every = jax.pmap(lambda one: jax.lax.all_gather(one, "devices"), axis_name="devices")(own)
    found = {
        "slices": len(set(every.addressable_shards[0].data.reshape(-1).tolist())),
        "platform": jax.devices()[0].platform,
        "device_kind": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "local_devices": jax.local_device_count(),
        "sum": int(total.addressable_shards[0].data.reshape(-1)[0]),
        "jax": jax.__version__,
    }
    print("\n" + json.dumps(found), flush=True)
    jax.distributed.shutdown()


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # a normal exit waits for the other hosts
