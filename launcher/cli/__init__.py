"""The command line: it parses options, calls the launcher, and prints. Nothing else prints or exits."""

import atexit
import gc
import importlib
import io
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import typer

# The sections of `tpus --help`. Each command has its module here, and a summary that fits on one line.
# The module defines it as a function or a Typer group of the same name. It imports the rest of the launcher inside its
# functions, so that a command loads only what it uses.
SECTIONS = {
    "Get ready": {
        "init": ("prepare", "Set this folder up for tpu-stacks."),
        "preflight": ("prepare", "Check credentials, permissions and zones."),
        "catalog": ("catalog", "Show accelerators, with their zones and prices."),
        "secrets": ("secrets", "Keep tokens and keys for jobs."),
    },
    "Train": {
        "train": ("train", "Start a job on every host, and see it through."),
        "rehearse": ("experiments", "Test on this computer that a trainer survives a preemption."),
        "sweep": ("experiments", "Run a command once per set of parameters."),
        "watch": ("runs", "Follow a run, and recover it after a preemption."),
        "wait": ("runs", "Wait for a run to end, and exit with its status."),
        "kill": ("runs", "Stop a run, or take it out of the queue."),
    },
    "See how it goes": {
        "status": ("status", "Show the state of runs and machines."),
        "logs": ("runs", "Show a run's log."),
        "health": ("reports", "Show each host's step, loss, speed, disk and memory."),
    },
    "Results and costs": {
        "runs": ("reports", "List runs, show one in detail, or compare several."),
        "collect": ("runs", "Fetch a run's output files."),
        "checkpoints": ("checkpoints", "List a run's checkpoints, and move one in or out."),
        "cost": ("reports", "Estimate what has been spent."),
        "clean": ("storage", "Remove old runs, checkpoints and unused files from the bucket."),
    },
    "Manage machines": {
        "plan": ("prepare", "Preview what `up` would change, and the cost per hour."),
        "up": ("machines", "Create the machines."),
        "down": ("machines", "Destroy the machines."),
        "list": ("machines", "List all machines, and mark those that no stack owns."),
        "scale": ("machines", "Replace the machines with another type or size."),
        "stop": ("machines", "Stop the machines and keep their disks."),
        "start": ("machines", "Start stopped machines."),
        "preempt": ("machines", "Simulate a preemption on a local stack."),
    },
    "Work on the hosts": {
        "setup": ("setup", "Install Python and the project's packages."),
        "verify": ("setup", "Check that the hosts are ready to train."),
        "sync": ("transfers", "Send the project to the hosts."),
        "copy": ("transfers", "Copy files to the hosts, or from them."),
        "exec": ("interactive", "Run a command on every host."),
        "repl": ("interactive", "Open one Python prompt for all hosts."),
        "debug": ("interactive", "Run a Python command under VS Code's debugger."),
        "ssh": ("access", "Open a terminal on a host."),
        "tunnel": ("access", "Reach a port on a host from this computer."),
        "reset": ("interactive", "Free accelerators that a process still holds."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}

HELP = """Train on the machines of a Pulumi stack.

\b
Example:
  tpus train -s local --up --down

For a command's options and examples: tpus COMMAND --help
"""


def build(only: str | None = None, with_commands: bool = True) -> "typer.Typer":
    """The application, with every command, or with just the one named.

    `tpus --help` needs only the summaries, and starts sooner without the commands.
    """
    import typer
    from typer.core import TyperGroup

    class InSections(TyperGroup):
        def format_commands(self, ctx: Any, formatter: Any) -> None:
            width = max(map(len, COMMANDS))
            for title, section in SECTIONS.items():
                with formatter.section(title):
                    formatter.write_dl([(name.ljust(width), summary) for name, (_, summary) in section.items()])

    app = typer.Typer(
        cls=InSections, help=HELP, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    app.callback()(lambda: None)  # without a callback, Typer would run a lone command without its name
    for name, (module_name, _) in COMMANDS.items():
        if with_commands and only in (None, name):
            module = importlib.import_module(f"launcher.cli.{module_name}")
            command = getattr(module, name, None) or getattr(module, f"{name}_")
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name)
            else:
                app.command(name, help=command.__doc__)(command)
    return app


def main() -> None:
    # Imports make many objects and little garbage. By default, collection takes a fifth of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    from launcher.cli.output import fail, show_progress
    from launcher.common.errors import LauncherError

    first = sys.argv[1] if len(sys.argv) > 1 else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a job's output need not fit the terminal's encoding
    show_progress()
    try:
        build(first if first in COMMANDS else None, with_commands=sys.argv[1:] != ["--help"])()
    except LauncherError as error:
        fail(str(error), error.exit_code)
    except OSError as error:
        fail(f"{error}. Fix that, then run the command again.", 1)
