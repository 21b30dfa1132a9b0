"""Write the manual's reference pages from the code: python -m tools.reference"""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from launcher import api
from launcher.cli import build
from launcher.options.declared import OPTIONS, flag_of, key_of
from training import arguments as trainer_arguments

DOCS = Path(__file__).resolve().parent.parent / "docs"
SHARED = {"--stack", "--json", "--dry-run"}
HEAD = """\
# Commands

<!-- Written by `python -m tools.reference` from the commands' help. Edit that instead. -->

`tpus COMMAND` is `python -m launcher COMMAND`. Commands work from any folder inside the project.

- `-s STACK` chooses the stack. The default is Pulumi's selected stack, else the only one that is up.
- `--json` prints a command's result as JSON. `--dry-run` prints the steps of a real run and changes nothing.
- After `--`, several words are an argument list, delivered byte for byte. A single word is a shell line.
- Results go to stdout and progress to stderr. Both are plain when piped or under `NO_COLOR`.
- `tpus --install-completion` sets up completion for your shell.

| Exit status | Meaning |
|---|---|
| 0 | The work succeeded on every host |
| The job's own | From `train`, `wait`, `watch` and `exec`, when the job failed. A death by signal N is 128 + N |
| 1 | Any other failure, including a run that was cancelled, stalled or over budget |
| 2 | Wrong usage or config |
| 124 | `wait --timeout` ran out |
| 130 | Ctrl-C |
"""
JOB_COMMANDS = ("train", "sweep", "rehearse", "setup", "verify")
JOB_OPTIONS = """\
## Options of a job

These are also keyword arguments in Python, and most can have a default under `[tool.tpu-stacks]` in `pyproject.toml`.
A list or `env` that you give adds to the project's, and any other value replaces it.
`--unset max-cost` ignores one default. A duration is seconds, or text such as `15m`, `1.5h` or `2d`, everywhere.

| Option | Commands | In Python | In `[tool.tpu-stacks]` | By `--resume` |
|---|---|---|---|---|"""
API_HEAD = """\
# Python methods

<!-- Written by `python -m tools.reference` from launcher/api/. Edit that instead. -->

[Use it from Python](api.md) has an example and the exceptions. A method with no description does what
[the matching command](commands.md) does. `**options` are [the options of a job](commands.md#options-of-a-job).
"""
TRAINER_HEAD = """\
# Trainer settings

<!-- Written by `python -m tools.reference` from training/config.py. Edit that instead. -->

```sh
python -m training 1b data.train=gs://BUCKET/shards optimizer.lr=3e-4 'data.eval=[a.txt,b.txt]'
```

These are the settings of [the built-in trainer](trainer.md). In a YAML file, `optimizer.lr` is `lr` under `optimizer`.
On the command line, `null` unsets a key, and a list is `[a,b]`, with any glob in quotes. The defaults apply where the
config, such as one in `training/configs/`, is silent.

| Key | Default | Meaning |
|---|---|---|
"""


def commands(group: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path}{name} ")
        else:
            yield path + name, command


def section(name: str, command: Any) -> str:
    text, _, examples = inspect.cleandoc(command.help).partition("\b")
    options = [each for each in command.params if each.param_type_name == "option" and not each.hidden]
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    usage = [name, *(each.metavar or each.name.upper() for each in arguments)]
    usage += [f"[{each.opts[-1]}{'' if each.is_flag else ' STACK'}]" for each in options if each.opts[0] in SHARED]
    lines = [f"## {name}", "", f"`tpus {' '.join(usage)}`", "", text.strip(), "", "```sh"]
    lines += [line.strip() for line in examples.strip().splitlines()[1:]] + ["```"]
    rows = []
    for option in options:
        if option.opts[0] not in SHARED:
            choices = "|".join(getattr(option.type, "choices", ()))
            value = "" if option.is_flag else f" {option.metavar or choices or option.name.upper()}"
            flags = ", ".join([*option.opts, *option.secondary_opts]) + value
            unsaid = option.default is not None and not option.is_flag and "efault" not in option.help
            default = f" Default: {option.default}." if unsaid else ""
            rows.append(f"| `{flags.replace('|', r'\|')}` | {option.help}{default} |")
    return "\n".join(lines + (["", "| Option | Meaning |", "|---|---|", *rows] if rows else []))


def job_options(by_name: dict[str, Any]) -> str:
    lines = [JOB_OPTIONS]
    for name, option in OPTIONS.items():
        takers = [each for each in JOB_COMMANDS if any(param.name == name for param in by_name[each].params)]
        cells = [
            "The command" if name == "command" else f"`{flag_of(name)}`",
            ", ".join(takers),
            f"`{name}`",
            f"`{key_of(name)}`" if option.in_project else "",
            "Kept" if option.stored else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def commands_page() -> str:
    by_name = dict(commands(typer.main.get_command(build())))
    return "\n".join([HEAD, job_options(by_name), *(section(*each) + "\n" for each in by_name.items())])


def method_row(name: str, method: Any) -> str:
    """Its parameters without `self` and their types, and its docstring on one line."""
    parameters = []
    for each in list(inspect.signature(method).parameters.values())[1:]:
        default = ... if inspect.isfunction(each.default) else each.default
        parameters.append(each.replace(annotation=each.empty, default=default))
    call = f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")
    return f"| `{call}` | {' '.join((method.__doc__ or '').split())} |"


def api_page() -> str:
    lines = [API_HEAD]
    for handle in (api.Stack, api.Run):
        lines += [f"## {handle.__name__}", "", str(handle.__doc__), "", "| Call | Description |", "|---|---|"]
        lines.append(method_row(handle.__name__, handle.__init__))
        lines += [method_row(name, method) for name, method in vars(handle).items() if not name.startswith("_")]
        lines.append("")
    return "\n".join(lines)


def trainer_page() -> str:
    rows = (f"| `{name}` | `{default}` | {meaning} |\n" for name, default, meaning in trainer_arguments.reference())
    return TRAINER_HEAD + "".join(rows)


PAGES = {"commands.md": commands_page, "api-reference.md": api_page, "trainer-config.md": trainer_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (DOCS / file).write_text(page())
