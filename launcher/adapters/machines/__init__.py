"""One interface for TPUs, GPU VMs and local hosts. Each kind's libraries load only when it is used."""

from launcher.adapters.machines.base import Machines
from launcher.values.contract import Cluster


def machines_of(cluster: Cluster) -> Machines:
    if cluster.kind == "tpu":
        from launcher.adapters.machines.tpu import TpuMachines

        return TpuMachines(cluster)
    if cluster.kind == "gpu":
        from launcher.adapters.machines.gce import GceMachines

        return GceMachines(cluster)
    from launcher.adapters.machines.local import LocalMachines

    return LocalMachines(cluster)
