"""What a sweep will do and cost, checked before anything is paid for."""

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from launcher.bucket import open_bucket
from launcher.cluster import Price
from launcher.common import units
from launcher.common.errors import UsageError
from launcher.common.naming import check_stack_name
from launcher.common.phrases import command_line, counted, files_of_size
from launcher.experiments import parameters
from launcher.experiments.copies import settings_for
from launcher.experiments.parameters import Parameters
from launcher.history.journal import run_names
from launcher.options.merge import Options, check
from launcher.project import trainer
from launcher.pulumi.stack import PulumiStack
from launcher.stacks.config import compute_config
from launcher.train import plan as launch_plan
from launcher.train.plan import LaunchPlan

MOST_COPIES = 64


@dataclass(frozen=True)
class Trial:
    parameters: Parameters
    plan: LaunchPlan


@dataclass(frozen=True)
class SweepPlan:
    name: str
    stack: PulumiStack
    settings: dict[str, Any]  # of each copy
    suffixes: tuple[str, ...]  # of the copies' names; none where the stack itself is used
    trials: tuple[Trial, ...]
    price: Price  # of one copy
    budget: float | None
    detach: bool

    def price_lines(self) -> list[str]:
        runs, copies, hourly = len(self.trials), len(self.suffixes) or 1, self.price.hourly
        where = f"{counted(copies, 'copy', 'copies')} of " if self.suffixes else ""
        what = f"{counted(runs, 'run')} on {where}{self.stack.name}"
        each = f" ({units.dollars(hourly)} each)" if hourly and copies > 1 else ""
        lines = [f"{what}: {units.per_hour(hourly and hourly * copies)} in all{each}."]
        if self.budget:
            share, rate = self.budget / runs, self.price.for_budget
            lasts = f", good for {units.duration(share / rate * 3600)} or more" if rate else ""
            lines.append(f"Budget: {units.dollars(self.budget)}. A run's first share is {units.dollars(share)}{lasts}.")
        elif hourly != 0:
            total = f" An hour of each run costs {units.dollars(hourly * runs)} in all." if hourly else ""
            lines.append(f"There is no budget: set one with --max-cost.{total}")
        return lines

    def steps(self) -> list[str]:
        sources = self.trials[0].plan.sources
        assert sources
        planned = [f"sync {files_of_size(len(sources.tree.entries), sources.tree.size)} once, for all runs"]
        if self.suffixes:
            planned.append(f"create the stacks {', '.join(f'{self.stack.name}-{suffix}' for suffix in self.suffixes)}")
        for trial in self.trials:
            words, variables = trial.plan.command, parameters.environment(trial.parameters)
            shown = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if name in " ".join(words)]
            line = "; ".join([*shown, command_line(words)])
            planned.append(f"start run {trial.plan.run} {'on a free copy' if self.suffixes else 'in its turn'}: {line}")
        return planned + ["destroy each copy as soon as no run is left for it"] * bool(self.suffixes)


def plan(
    stack: PulumiStack,
    sets: Sequence[Parameters],
    copies: int,
    options: Options,
    in_place: bool = False,
    detach: bool = False,
) -> SweepPlan:
    """`options.name` begins the runs' names, and `options.max_cost` is for all of them together."""
    if not 1 <= copies <= MOST_COPIES:
        raise UsageError(f"--copies takes a number from 1 to {MOST_COPIES}.")
    if in_place and copies > 1:
        raise UsageError("--in-place uses the stack itself, and makes no copies. Leave one of the two out.")
    settings, tag = {} if in_place else settings_for(stack, stack.settings(), {}), os.urandom(2).hex()
    price = stack.cluster().price if in_place else compute_config(stack, settings).price()
    suffixes = tuple(f"s{tag}-{number + 1}" for number in range(0 if in_place else min(copies, len(sets))))
    for suffix in suffixes:
        check_stack_name(f"{stack.name}-{suffix}")
    name = options.name or time.strftime("sweep-%Y%m%d-") + tag
    base = launch_plan.plan(stack, msgspec.structs.replace(options, name=None, up=not in_place, queue=True))
    if base.options.max_cost and price.for_budget is None:
        raise UsageError(f"--max-cost needs a price, and {stack.name} has none. Set hourlyRate in the stack.")
    words = _with_overrides(base, list(sets[0]))
    parameters.check_used(list(sets[0]), words, list(base.options.env.values()))
    width = len(str(len(sets)))
    trials = tuple(_trial(base, f"{name}-{n:0{width}}", words, each) for n, each in enumerate(sets, 1))
    if taken := {trial.plan.run for trial in trials} & set(run_names(open_bucket(stack.bucket_url()))):
        raise UsageError(f"There is already a run {min(taken)}. Choose another --name.")
    return SweepPlan(name, stack, settings, suffixes, trials, price, base.options.max_cost, detach)


def _with_overrides(base: LaunchPlan, names: Sequence[str]) -> tuple[str, ...]:
    """The built-in trainer takes key=value, so it needs no placeholders."""
    words, project = base.command, base.stack.project
    if words[1:3] != ("-m", trainer.module_in(words, project, base.options.sync or project.root)):
        return words
    unused = parameters.unused_names(names, [*words, *base.options.env.values()])
    return (*words, *(f"{name.lower()}={{{name}}}" for name in unused))


def _trial(base: LaunchPlan, run: str, words: Sequence[str], chosen: Mapping[str, str]) -> Trial:
    env = {name: parameters.fill(value, chosen) for name, value in base.options.env.items()}
    command = parameters.command(words, chosen)
    options = msgspec.structs.replace(base.options, name=run, command=command, env=env | parameters.environment(chosen))
    return Trial(dict(chosen), replace(base, run=run, command=command, options=check(options)))
