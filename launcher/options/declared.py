"""Every option of a job, declared once.

The command line, the Python API, `[tool.tpu-stacks]`, `--resume` and docs/commands.md all derive from these classes.
To add an option, declare it in the first class whose commands can use it, and read it as `options.NAME`.

The classes also type the API's keyword arguments. `tpus --help` loads this module, so it imports nothing slow.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypedDict

type StrPath = str | os.PathLike[str]
type Strings = str | Sequence[str]  # one string stands for a list of one
type Variables = Mapping[str, str]
type Duration = float | str  # seconds, or text such as "15m"
type Time = float | str  # a Unix time, or the text that the command line takes
type Command = str | Sequence[StrPath]  # a string is a shell line, and a list is delivered word for word

MAX_SYNC_MB = 500


class Option(NamedTuple):
    metavar: str  # what the help calls the value; empty for a switch
    help: str
    default: Any = None  # applies when neither the user, the project nor a resumed run gives a value
    flag: str = ""  # only where the flag is not the option's name with dashes
    in_project: bool = False  # whether [tool.tpu-stacks] may give a default
    stored: str = ""  # its place in a run's Spec, such as "policy.restarts", from which --resume inherits it
    resume_replaces: bool = False  # a list given with --resume replaces the run's, instead of adding to it
    resume_syncs: bool = False  # giving it with --resume syncs the project again


class PackageOptions(TypedDict, total=False):
    """For `setup` and `verify`, and for every command that runs a job."""

    sync: Annotated[
        StrPath, Option("DIR", "The folder to sync. Default: the project.", in_project=True, resume_syncs=True)
    ]
    max_sync_mb: Annotated[float, Option("MB", "The size limit of the synced folder.", MAX_SYNC_MB, in_project=True)]
    pip: Annotated[
        Strings,
        Option("PKG", "A package besides the project's.", in_project=True, stored="packages.pip", resume_syncs=True),
    ]
    extras: Annotated[
        Strings,
        Option(
            "NAME",
            "An extra of the project.",
            flag="--extra",
            in_project=True,
            stored="packages.extras",
            resume_syncs=True,
        ),
    ]
    groups: Annotated[
        Strings,
        Option(
            "NAME",
            "A dependency group of the project.",
            flag="--group",
            in_project=True,
            stored="packages.groups",
            resume_syncs=True,
        ),
    ]
    apt: Annotated[
        Strings,
        Option(
            "PKG",
            "A system package. Local hosts only check for it.",
            in_project=True,
            stored="packages.apt",
            resume_syncs=True,
        ),
    ]
    python: Annotated[
        str,
        Option(
            "VERSION",
            "The hosts' Python. Default: the project's, else the launcher's.",
            in_project=True,
            stored="packages.python",
            resume_syncs=True,
        ),
    ]
    jax: Annotated[
        bool, Option("", "Add JAX where the project lists no framework.", in_project=True, stored="packages.jax")
    ]
    env: Annotated[
        Variables, Option("K=V", "A variable for the job. Stored with the run.", in_project=True, stored="env")
    ]
    secrets: Annotated[
        Strings,
        Option(
            "NAME",
            "A secret for the job and for installing its packages.",
            flag="--secret",
            in_project=True,
            stored="secrets",
        ),
    ]
    unset: Annotated[
        Strings, Option("OPTION", "Ignore what [tool.tpu-stacks] or the resumed run sets for an option, as max-cost.")
    ]


class RehearseOptions(PackageOptions, total=False):
    """For `rehearse`, `sweep` and `train`."""

    name: Annotated[str, Option("NAME", "The run's name. Default: the date and time.")]
    data: Annotated[
        Strings,
        Option(
            "PATH[=SOURCE]",
            "Data that the job finds at PATH: uploaded once, or already at gs://.",
            in_project=True,
            stored="data",
            resume_syncs=True,
        ),
    ]
    setup: Annotated[
        Strings,
        Option(
            "COMMAND", "A shell line to run once on each host.", in_project=True, stored="setup", resume_replaces=True
        ),
    ]
    resume_arg: Annotated[
        str,
        Option(
            "TEXT",
            "Added when there is a checkpoint, with {step} or {path} filled in. It goes at {resume}, or last.",
            in_project=True,
            stored="resume_arg",
        ),
    ]
    max_restarts: Annotated[int, Option("N", "Restarts after a crash.", 0, in_project=True, stored="policy.restarts")]
    max_stalls: Annotated[int, Option("N", "Restarts after a stall.", 2, in_project=True, stored="policy.stalls")]
    stall_timeout: Annotated[
        Duration,
        Option(
            "DURATION",
            "Time without progress that is a stall, as 15m; 0 for never.",
            in_project=True,
            stored="policy.stall_timeout",
        ),
    ]


class SweepOptions(RehearseOptions, total=False):
    """For `sweep` and `train`."""

    max_preemptions: Annotated[
        int, Option("N", "Recoveries after a preemption.", 50, in_project=True, stored="policy.preemptions")
    ]
    max_cost: Annotated[
        float, Option("USD", "Save and release the machines at this cost.", in_project=True, stored="budget.usd")
    ]
    collect: Annotated[
        Strings,
        Option("PATTERN", "Files to fetch at the end.", in_project=True, stored="collect", resume_replaces=True),
    ]
    into: Annotated[StrPath, Option("DIR", "Where collected files go. Default: collected/NAME.")]
    notify: Annotated[
        Strings,
        Option("NAME", "A secret or variable holding a URL.", in_project=True, stored="notify", resume_replaces=True),
    ]


class TrainOptions(SweepOptions, total=False):
    """For `train` alone. None is a project default: creating or destroying machines must show in the command."""

    resume: Annotated[str, Option("NAME", "Continue a run that has ended.")]
    up: Annotated[bool, Option("", "Create the machines first.", False)]
    down: Annotated[bool, Option("", "Destroy the machines once no run is left, however it ends.", False)]
    queue: Annotated[
        bool, Option("", "Record the run and return. It starts when its turn and the machines come.", False)
    ]
    start_at: Annotated[Time, Option("TIME", "Queue the run for 22:00, or a date and time.")]


class _AllOptions(TrainOptions, total=False):
    """The command is an argument and not a keyword, but is merged and inherited like any option."""

    command: Annotated[
        Command,
        Option(
            "[-- COMMAND]",
            "Several words are an argument list. One word is a shell line.",
            in_project=True,
            stored="command",
            resume_syncs=True,
        ),
    ]


OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in _AllOptions.__annotations__.items()}
TYPES: dict[str, Any] = {name: hint.__origin__ for name, hint in _AllOptions.__annotations__.items()}


def key_of(name: str) -> str:
    """The option's key in [tool.tpu-stacks]."""
    return name.replace("_", "-")


def flag_of(name: str) -> str:
    return OPTIONS[name].flag or f"--{key_of(name)}"
