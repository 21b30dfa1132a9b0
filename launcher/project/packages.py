"""Resolving a project's packages into a lock, on one of the hosts."""

from collections.abc import Iterable

from launcher.cluster import Cluster
from launcher.common.progress import phase
from launcher.history.events import Bundle, Packages, Spec
from launcher.ssh.fleet import Fleet

SETUP_TIMEOUT = 3600.0


def describe(packages: Packages) -> str:
    parts = [f"Python {packages.python}", *filter(None, [packages.source]), *packages.pip, *packages.apt]
    parts += [*(f"extra {name}" for name in packages.extras), *(f"group {name}" for name in packages.groups)]
    return ", ".join(parts + ["JAX (unless those bring PyTorch or TensorFlow)"] * packages.jax)


def resolve(
    fleet: Fleet,
    cluster: Cluster,
    packages: Packages,
    code: Bundle,
    secrets: Iterable[str],
    earlier: Spec | None = None,
) -> str:
    """The digest of a lock for `packages`. An earlier run's lock is kept, as far as the hardware allows."""
    if earlier and earlier.lock and earlier.packages == packages:
        return earlier.lock
    request = {
        "store": cluster.store,
        "request": packages,
        "bundle": code,
        "vault": cluster.vault,
        "secrets": list(secrets),
        "prefer": (earlier and earlier.lock) or None,
    }
    with phase("Resolving packages"):
        return fleet.all("Resolving packages", lambda link: link.call("resolve", SETUP_TIMEOUT, **request), [0])[0]
