"""Copied into each environment, where every Python imports it as it starts. So it imports next to nothing."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


class TeachJax:
    """Lets a bare `jax.distributed.initialize()` find the hosts, where JAX itself detects no cluster."""

    def find_spec(self, name: str, path: "list[str] | None" = None, target: object = None) -> object:
        if name != "jax._src.clusters":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_teach(module: "ModuleType") -> None:
                load(module)
                _add_cluster(module.ClusterEnv)

            vars(spec.loader)["exec_module"] = load_and_teach
        return spec


def _add_cluster(base: "Any") -> None:
    """JAX asks the subclasses of `base` in the order in which they were made, so its own come first."""

    class Hosts(base):
        name = "tpu-stacks"

        @classmethod
        def is_env_present(cls) -> bool:
            return "LAUNCHER_COORDINATOR" in os.environ

        @classmethod
        def get_coordinator_address(cls, *_: object, **__: object) -> str:
            address = os.environ["LAUNCHER_COORDINATOR"]
            if address.startswith("127."):  # JAX would listen on every address of the user's computer
                os.environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", address)
            return address

        @classmethod
        def get_process_count(cls) -> int:
            return int(os.environ["LAUNCHER_HOST_COUNT"])

        @classmethod
        def get_process_id(cls) -> int:
            return int(os.environ["LAUNCHER_HOST_INDEX"])


if "LAUNCHER_COORDINATOR" in os.environ:
    sys.meta_path.insert(0, TeachJax())  # type: ignore[arg-type]
if "LAUNCHER_SITE" in os.environ:  # the project's editable packages, which a mere PYTHONPATH does not activate
    import site

    usual = len(sys.meta_path)
    site.addsitedir(os.environ["LAUNCHER_SITE"])
    # Their finders go first. Otherwise the folder lib/ on PYTHONPATH would pass for the package lib/lib/.
    sys.meta_path[:] = sys.meta_path[usual:] + sys.meta_path[:usual]
