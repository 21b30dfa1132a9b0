"""Checks that a stack can come up, each failure with its fix."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.common.errors import LauncherError
from launcher.google.access import default_project
from launcher.machines.config import BaseConfig, ComputeConfig
from launcher.machines.stray_keys import refuse_stray_keys
from launcher.project.root import Project
from launcher.pulumi import engine
from launcher.pulumi.backend import Backend
from launcher.pulumi.stack import PulumiStack, engine_of, listed
from launcher.stacks.checks import Check, checked

OLDEST_PULUMI = (3, 125)


def preflight(project: Project, stack: PulumiStack | None) -> list[Check]:
    """With no stack, the checks that every cloud stack needs."""
    backend = Backend.of(project)
    checks = [checked("Pulumi", lambda: _pulumi(project, backend))]
    if checks[-1].ok:
        checks += [checked("Pulumi state", lambda: _state(project, backend)), checked("Python", _python)]
    has_state = len(checks) > 1 and checks[1].ok
    config = None
    if stack is not None:
        checks.append(checked("config", lambda: _config(stack)))
        if not checks[-1].ok:
            return checks
        config = stack.config()
    if config and not config.is_cloud:
        return [*checks, checked("sshd", _sshd)]
    return [*checks, *_cloud(stack, config, has_state)]


def _pulumi(project: Project, backend: Backend) -> str:
    version = engine_of(project, backend).ask("version").strip().removeprefix("v")
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_PULUMI:
        raise LauncherError(f"Pulumi {version} is too old. Upgrade it with: curl -fsSL https://get.pulumi.com | sh")
    return f"{version}, at {engine.program()}"


def _state(project: Project, backend: Backend) -> str:
    count = len(listed(project, backend))
    return f"{count} stacks in {backend.url}{'' if backend.logged_in else ', for want of a login'}"


def _config(stack: PulumiStack) -> str:
    stack.project.check_program()
    refuse_stray_keys(stack.settings())
    return " ".join(stack.config().warnings) or stack.config_file.name


def _python() -> str:
    """Bare Pulumi commands run the program with the python3 on PATH. The launcher's own use the launcher's."""
    python = shutil.which(os.environ.get("PULUMI_PYTHON_CMD") or "python3")
    probe = "from importlib.metadata import version; version('tpu-stacks')"
    if python and subprocess.run([python, "-P", "-c", probe], capture_output=True).returncode == 0:
        return python
    activate = Path(sys.executable).with_name("activate")
    return f"{sys.executable}; before a bare `pulumi up`, run: . {activate}"


def _sshd() -> str:
    import tempfile

    from launcher.machines.local import sshd, sshd_setup

    with tempfile.TemporaryDirectory() as scratch:
        hosts = [sshd.SshHost(Path(scratch, "host"))]
        try:
            sshd.start(hosts)
        finally:
            sshd.remove(hosts)
    return f"{sshd_setup.sshd()} starts"


def _cloud(stack: PulumiStack | None, config: ComputeConfig | BaseConfig | None, has_state: bool) -> Iterator[Check]:
    from launcher.machines.zones import allowed_zones
    from launcher.stacks import project_checks as checks

    gcp_project = (stack and stack.settings()["config"].get("gcp:project")) or default_project()
    if stack and isinstance(config, ComputeConfig) and config.existing:
        from launcher.stacks.existing_checks import run_all

        yield from run_all(stack, config)
        return
    if stack and has_state:
        with suppress(LauncherError):
            gcp_project = stack.base().project
    if stack and has_state and isinstance(config, ComputeConfig):
        yield (base := checked("base", lambda: f"{config.base} is up, with {stack.base().store}"))
        if base.ok:
            yield checked("region", lambda: ", ".join(allowed_zones(config, stack.base())))
    yield from checks.run_all(gcp_project, config, stack.published() if stack else None)
