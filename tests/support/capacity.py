"""The ways of getting machines, for tests on the stand-in cloud."""

A, B = "us-central1-a", "us-central1-b"
BASE = "base-us-central1"
WAYS = {
    "race": {"accelerator": ["v6e-4", "v5e-4"], "queued": True},
    "in-turn": {"accelerator": ["v6e-4", "v5e-4"]},
    "gpus-in-turn": {"accelerator": ["l4", "t4"]},
    "slices": {"accelerator": "v6e-4", "slices": 2},
    "queued-slices": {"accelerator": "v6e-4", "slices": 2, "queued": True},
    "vm": {"accelerator": "v6e-4", "api": "compute"},
    "pods": {"accelerator": "v5p-16", "api": "compute", "slices": 2, "zones": [A]},
    "tpu7x": {"accelerator": "tpu7x-16", "spot": False, "zones": ["us-central1-c"]},
    "flex-node": {"accelerator": "v6e-4", "flexStart": True},
    "flex-pod": {"accelerator": "v5p-16", "api": "compute", "flexStart": True, "zones": [A]},
    "flex-gpu": {"accelerator": "l4", "flexStart": True},
    "flex-gpus": {"accelerator": "l4", "hosts": 2, "flexStart": True},
}


def new_stack(rig, name, **config):
    rig.configure(name, **{"zones": [A, B], "base": BASE, **config})
    return rig.stack(name)


def clean_up(cloud):
    """Whatever a test set, or left when it failed."""
    cloud.refusals.clear()
    cloud.holding, cloud.age, cloud.tpus.replaces_slices = False, 0, False
    with cloud.lock:
        for execution in cloud.run.running:
            execution.kill()
        for machine in cloud.machines:
            cloud.guests.halt(machine.guests, keep_disks=False)
            cloud.meter.set(machine.path, None)
        tables = [cloud.tpus.nodes, cloud.tpus.requests, cloud.compute.vms, cloud.compute.disks, cloud.groups.groups]
        for table in (*tables, cloud.scheduler.jobs, cloud.run.denied):
            table.clear()
