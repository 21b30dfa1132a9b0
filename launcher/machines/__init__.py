"""TPUs, GPU VMs and local hosts behind one interface, with their catalog and config. Start at `interface.py`."""

import pkgutil

from launcher.cluster import Cluster
from launcher.machines.interface import Machines
from launcher.machines.kinds import traits_of

__all__ = ["machines_of", "traits_of"]


def machines_of(cluster: Cluster) -> Machines:
    machines: Machines = pkgutil.resolve_name(traits_of(cluster).implementation)(cluster)
    return machines
