"""A Pulumi stack. The most frequent questions are answered from caches and the bucket, without starting Pulumi."""

import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from launcher.base_output import Base
from launcher.cluster import Cluster
from launcher.common.errors import LauncherError, StackNotUp, Unavailable, UsageError, suggestion
from launcher.common.home import cache, home, local_bucket
from launcher.common.naming import NAME
from launcher.common.progress import log
from launcher.google.access import PROJECT_VARIABLES
from launcher.host.files import write_atomically
from launcher.machines import lifecycle
from launcher.project.root import BUCKET_VARIABLE, Project
from launcher.pulumi import pointers, state_file
from launcher.pulumi.backend import Backend, selected_stack
from launcher.pulumi.stack_file import read_yaml, write_yaml
from launcher.pulumi.state import State

if TYPE_CHECKING:
    from launcher.machines.config import BaseConfig, ComputeConfig
    from launcher.pulumi.engine import Engine


def engine_of(project: Project, backend: Backend) -> "Engine":
    from launcher.pulumi.engine import Engine

    return Engine(project.pulumi_dir, backend.absolute_url)


def listed(project: Project, backend: Backend, only_up: bool = False) -> dict[str, dict[str, Any]]:
    """The project's stacks in the state, by name, each as `pulumi stack ls` describes it."""
    from launcher.pulumi.errors import DamagedState

    try:
        stacks = json.loads(engine_of(project, backend).ask("stack", "ls", "--json"))
    except DamagedState:  # one damaged state file fails the whole list, so each stack is asked by itself
        if backend.is_service:
            raise
        names = {*project.stack_names(), *(each.stack for each in pointers.known(backend))}
        names = state_file.stack_names(backend.folder, backend.project) if backend.folder else names
        states = {name: PulumiStack(project, name, backend).salvaged_state() for name in sorted(names)}
        stacks = [
            {"name": name, "resourceCount": len(state.resources) or bool(state.damage)}
            for name, state in states.items()
            if state.export or state.damage
        ]
    return {each["name"]: each for each in stacks if each.get("resourceCount") or not only_up}


class PulumiStack:
    def __init__(self, project: Project, name: str, backend: Backend | None = None) -> None:
        self.project = project
        self.backend = backend or Backend.of(project)
        self.name = name.rpartition("/")[2]
        # What Pulumi's -s takes.
        self.reference = name if self.backend.is_service or project.has_own_program else self.name

    @classmethod
    def select(cls, project: Project, name: str | None, fresh: bool = False) -> Self:
        """The named stack; by default Pulumi's selected one, else the only one that is up.

        `fresh` asks Pulumi which are up, as a command that takes machines away must. The quick answer comes from
        the buckets, and lacks a stack whose `up` failed or whose bucket cannot be reached.
        """
        backend = Backend.of(project)
        if name is None:
            return cls._default(project, backend, fresh)
        stack = cls(project, name, backend)
        if stack.name not in project.stack_names() and not stack._pointer():
            names = {*project.stack_names(), *(each.rpartition("/")[2] for each in listed(project, backend))}
            if stack.name not in names:
                hint = suggestion(name, names) or f" The stacks are {', '.join(sorted(names))}."
                raise UsageError(f"There is no stack {name}.{hint} To add one, write {project.stack_file('NAME')}.")
        return stack

    @classmethod
    def _default(cls, project: Project, backend: Backend, fresh: bool) -> Self:
        if name := selected_stack(project):
            stack = cls(project, name, backend)
            if stack.published() or not stack.is_base:
                return stack
        up = []
        if backend.folder:  # nobody else uses this state, so this computer has seen all of its stacks
            up = [s for p in pointers.known(backend) if (s := cls(project, p.stack, backend)).published()]
        if fresh or not up:
            others = listed(project, backend, only_up=True).keys() - {stack.name for stack in up}
            up += [stack for name in sorted(others) if (stack := cls(project, name, backend))._may_have_machines()]
        if len(up) == 1:
            return up[0]
        if up:
            raise UsageError(f"Several stacks are up: {', '.join(stack.name for stack in up)}. Choose with -s STACK.")
        raise UsageError(f"No stack is up or selected. Choose with -s STACK, from {', '.join(project.stack_names())}.")

    def _may_have_machines(self) -> bool:
        state = self.salvaged_state()
        return bool(state.lease or (state.damage and not state.base and not self.is_base))

    @cached_property
    def engine(self) -> "Engine":
        return engine_of(self.project, self.backend)

    @cached_property
    def engine_without_program(self) -> "Engine":
        """For commands that need only the state, which so work whatever has happened to the project's files."""
        from launcher.pulumi.engine import Engine

        file = cache("pulumi", "projects", self.project.name, "Pulumi.yaml")
        write_atomically(
            file, f"name: {self.project.name}\nruntime: {{name: python, options: {{toolchain: pip}}}}\n".encode()
        )
        return Engine(file.parent, self.backend.absolute_url)

    @cached_property
    def owner(self) -> str:
        organization = ""
        if self.backend.is_service:
            if "/" not in self.reference and (pointer := self._pointer()):
                return pointer.owner
            organization = self.reference.split("/")[0] if "/" in self.reference else self._organization()
        return self.backend.owner(self.name, organization)

    def _organization(self) -> str:
        """Pulumi Cloud lists a stack's page as .../ORGANIZATION/PROJECT/STACK."""
        page = listed(self.project, self.backend).get(self.name, {}).get("url")
        if page is None:
            raise StackNotUp(f"Stack {self.name} does not exist yet. Create it with: tpus init")
        return page.split("/")[-3]

    @property
    def config_file(self) -> Path:
        """The project's file for the stack. A temporary copy of a stack keeps its own among the launcher's files."""
        in_project = self.project.stack_file(self.name)
        is_copy = not in_project.exists() and self._copy_config_file.exists()
        return self._copy_config_file if is_copy else in_project

    @property
    def _copy_config_file(self) -> Path:
        return home() / "copies" / self.backend.owner("") / self.project.stack_file(self.name).name

    def settings(self) -> dict[str, Any]:
        """The whole config file. For a stack that has none here, what its last `up` used."""
        if not self.config_file.exists():
            return {"config": self.salvaged_state().applied_config}
        settings = read_yaml(self.config_file)
        if not isinstance(settings.get("config") or {}, dict):
            raise UsageError(f"In {self.config_file}, config must hold keys and values. Correct it.")
        return {**settings, "config": settings.get("config") or {}}

    def config(self) -> "ComputeConfig | BaseConfig":
        from launcher.machines.config import parse

        return parse(self.settings()["config"], self.name)

    @property
    def is_base(self) -> bool:
        keys = {key.removeprefix(f"{NAME}:") for key in self.settings()["config"]}
        return "region" in keys and not keys & {"accelerator", "machineType"}

    def state(self) -> State:
        """The state, from Pulumi. A stack that does not exist has an empty one, and a damaged one is an error."""
        state = self.salvaged_state()
        if state.damage:
            way_out = "" if state.base else f" `tpus down -s {self.name}` releases its machines in any case."
            raise Unavailable(f"{state.damage}{way_out}")
        return state

    def salvaged_state(self) -> State:
        """Like `state`, but a damaged state file is read from its backup, so that machines can still be found."""
        from launcher.pulumi.errors import DamagedState, NoSuchStack

        try:
            return State(json.loads(self.engine_without_program.ask("stack", "export", "-s", self.reference)))
        except NoSuchStack:
            return State({})
        except DamagedState:
            if self.backend.is_service:
                raise
            return state_file.salvage(self.backend, self.name)

    def cluster(self) -> Cluster:
        """The machines as of the last `up` or recovery."""
        cluster = self.published()
        if cluster is None and (cluster := self.state().cluster):
            cluster = lifecycle.current(cluster)
        if cluster:
            self.remember(cluster.store)
            return cluster
        if self.is_base:
            raise UsageError(f"{self.name} is a base stack, which has no machines. Choose another with -s STACK.")
        command = self.project.pulumi_command(f"up -s {self.reference}")
        raise StackNotUp(f"Stack {self.name} has no machines. Create them with: {command}")

    def remember(self, bucket: str) -> None:
        pointer = pointers.Pointer(
            backend=self.backend.id, stack=self.name, owner=self.owner, store=bucket, project=self.project.name
        )
        if pointer != self._pointer():
            pointers.remember(pointer)

    def _pointer(self) -> pointers.Pointer | None:
        found = [pointer for pointer in pointers.known(self.backend) if pointer.stack == self.name]
        if "/" in self.reference:
            found = [pointer for pointer in found if pointer.owner == self.owner]
        return found[0] if len(found) == 1 else None

    def published(self) -> Cluster | None:
        """The copy of its `cluster` output that the stack keeps in the bucket while it is up."""
        if pointer := self._pointer():
            with suppress(LauncherError):  # Pulumi may still answer
                return lifecycle.published(pointer.store, pointer.owner)
        return None

    def base(self, name: str | None = None) -> Base:
        """The output of the base stack `name`: by default the one in this stack's config, or this very stack."""
        if not name:
            from launcher.machines.config import ComputeConfig
            from launcher.machines.planned import base_of_bucket

            if isinstance(config := self.config(), ComputeConfig) and config.bucket:
                return base_of_bucket(config, self.settings()["config"].get("gcp:project"))
            name = str(getattr(config, "base", self.reference))
        if "/" in self.reference and "/" not in name:
            name = f"{self.reference.rpartition('/')[0]}/{name}"
        stack = PulumiStack(self.project, name, self.backend)
        base = stack.state().base
        if base is None:
            command = self.project.pulumi_command(f"up -s {name}")
            raise StackNotUp(f"The base stack {name} is not up. Create it with: {command}")
        stack.remember(base.store)
        return base

    def known_bucket_url(self) -> str | None:
        """The stack's bucket, if this computer has used it."""
        return pointer.store if (pointer := self._pointer()) else None

    def bucket_url(self) -> str:
        """The stack's bucket, whether it is up, down, removed or never seen on this computer."""
        if bucket := self.known_bucket_url():
            return bucket
        if bucket := self.salvaged_state().store:
            self.remember(bucket)
            return bucket
        return self.base().store if self.config().is_cloud else local_bucket()

    def ensure_exists(self) -> None:
        """Create the stack in the state. Pulumi writes its salt into a scratch project, not into the user's file."""
        import tempfile

        from launcher.pulumi.engine import Engine
        from launcher.pulumi.errors import StackExists

        if not self.backend.logged_in:
            log.info("You are not logged in to Pulumi, so the state is in ~/.pulumi, as with: pulumi login --local")
        provider = read_yaml(self.config_file).get("secretsprovider") if self.config_file.exists() else None
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "Pulumi.yaml").write_text(f"name: {NAME}\nruntime: python\n")
            words = ["stack", "init", self.reference, "--no-select", f"--secrets-provider={provider or 'default'}"]
            with suppress(StackExists):
                Engine(Path(scratch), self.backend.absolute_url).ask(*words)

    def copy(self, suffix: str, settings: dict[str, Any] | None = None) -> Self:
        """An independent stack, by default with the same settings. It is not up yet. `remove` it once it is down."""
        from launcher.common.naming import check_stack_name

        copy = type(self)(self.project, f"{self.reference}-{suffix}", self.backend)
        check_stack_name(copy.name)
        if copy.name in self.project.stack_names():
            raise UsageError(f"The project already has a stack {copy.name}. Choose another name.")
        write_yaml(copy._copy_config_file, settings or self.settings())
        copy.ensure_exists()
        return copy

    def remove(self) -> None:
        """Forget a stack that is down. Its runs and costs stay in the bucket, and the project's files stay too."""
        from launcher.pulumi.errors import NoSuchStack

        with suppress(NoSuchStack):
            self.engine.ask("stack", "rm", self.reference, "--yes", "--preserve-config")
        if self.config_file != self.project.stack_file(self.name):
            self.config_file.unlink()


def bucket_urls(project: Project) -> list[str]:
    """Every bucket that the project is known to have used. Only base stacks not yet seen here are asked of Pulumi.

    Where nothing on this computer names one, Google is asked.
    """
    backend = Backend.of(project)
    for name in project.stack_names():
        stack = PulumiStack(project, name, backend)
        if not stack._pointer():
            with suppress(UsageError, StackNotUp):
                if stack.is_base:
                    stack.base()
    urls = {pointer.store for pointer in pointers.known(backend)}
    if Path(local_bucket()).is_dir():
        urls.add(local_bucket())
    if named := os.environ.get(BUCKET_VARIABLE, "").strip():
        urls.add(f"gs://{named.removeprefix('gs://').rstrip('/')}")
    if not urls and any(map(os.environ.get, PROJECT_VARIABLES)):
        from launcher.google.buckets import data_buckets

        return data_buckets()
    return sorted(urls)
