"""The `secrets` commands."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import DryRun, Json, StackName, Yes, open_project
from launcher.cli.output import note, print_json, print_plan, print_table
from launcher.common.errors import UsageError
from launcher.common.units import instant

if TYPE_CHECKING:
    from launcher.secrets.store import SecretStore

SecretName = Annotated[str, typer.Argument(metavar="NAME", help="The variable that jobs get, such as HF_TOKEN.")]

secrets = typer.Typer(
    help="Keep tokens and keys for `train --secret NAME`.\n\n\b\nExample:\n  tpus secrets set HF_TOKEN -s v4-32",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _secret_store(stack: str | None) -> "SecretStore":
    from launcher.stacks.secrets import open_secret_store

    return open_secret_store(open_project(), stack)


@secrets.command("set", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def set_(context: typer.Context, name: SecretName, stack: StackName = None, dry_run: DryRun = False) -> None:
    """Store a secret's value, read from a prompt or from stdin.

    \b
    Example:
      tpus secrets set HF_TOKEN -s v4-32 < token.txt
    """
    import getpass

    from launcher.stacks.secrets import LARGEST, check_name, plan_set, set_secret

    if context.args:
        raise UsageError("Give only the secret's name. Its value is asked for or piped in, to keep it out of history.")
    check_name(name)
    secret_store = _secret_store(stack)
    if dry_run:
        return print_plan(plan_set(secret_store, name))
    asked = sys.stdin.isatty()
    value = getpass.getpass(f"Value of {name}: ").encode() if asked else sys.stdin.buffer.read(LARGEST + 1)
    version = set_secret(secret_store, name, value)
    note(f"Stored version {version} of {name} in {secret_store.where}. Use it with: tpus train --secret {name}")


@secrets.command("list")
def list_(stack: StackName = None, as_json: Json = False) -> None:
    """List the secrets, without their values.

    \b
    Example:
      tpus secrets list -s v4-32
    """
    from launcher.stacks.secrets import list_secrets

    secret_store = _secret_store(stack)
    found = list_secrets(secret_store)
    if as_json:
        print_json(found)
    elif found:
        rows = [[one.name, one.version or "no value", one.updated and instant(one.updated)] for one in found]
        print_table(["NAME", "VERSION", "UPDATED"], rows)
    else:
        note(f"There are no secrets in {secret_store.where}. Add one with: tpus secrets set NAME")


@secrets.command()
def delete(name: SecretName, stack: StackName = None, yes: Yes = False, dry_run: DryRun = False) -> None:
    """Destroy all of a secret's values.

    \b
    Example:
      tpus secrets delete HF_TOKEN -s v4-32
    """
    from launcher.stacks.secrets import delete_secret, plan_delete

    secret_store = _secret_store(stack)
    plan = plan_delete(secret_store, name)
    if dry_run:
        return print_plan(plan)
    if not yes and sys.stdin.isatty():
        typer.confirm(f"This will {plan[0]}. Go on?", abort=True, err=True)
    delete_secret(secret_store, name)
    note(f"Deleted {name} from {secret_store.where}.")
