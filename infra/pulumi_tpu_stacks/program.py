"""The program of the stacks that `tpus init` sets up: a stack's config chooses a component and its arguments."""

import gc
import re
from typing import Any

import pulumi
from pulumi.runtime.config import get_config_env

from launcher.machines.config import BaseConfig, parse
from launcher.machines.settings import Settings
from launcher.machines.stray_keys import refuse_stray_keys
from launcher.project.root import Project
from launcher.pulumi.backend import read_yaml
from launcher.pulumi.stack_file import drop_fresh_salt
from pulumi_tpu_stacks import context
from pulumi_tpu_stacks.components import Base, GpuVms, LocalHosts, Tpu


def main() -> None:
    gc.set_threshold(200_000)  # Google's provider defines thousands of classes, and leaves little garbage
    drop_fresh_salt(pulumi.get_stack())
    settings = Settings(get_config_env() | (pulumi.runtime.config.CONFIG.get() or {})).values
    with context.plain_errors():
        if (file := Project.find().stack_file(pulumi.get_stack())).is_file():
            refuse_stray_keys(read_yaml(file))
        config = parse(settings, pulumi.get_stack())
    args: dict[str, Any] = {re.sub(r"[A-Z]", r"_\g<0>", key).lower(): value for key, value in settings.items()}
    if isinstance(config, BaseConfig):
        pulumi.export("base", Base("base", **args).base)
    else:
        component = {"tpu": Tpu, "gpu": GpuVms, "local": LocalHosts}[config.kind]
        pulumi.export("cluster", component("machines", **args).cluster)
