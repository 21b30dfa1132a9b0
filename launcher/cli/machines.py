"""Commands that create, change and remove machines."""

from typing import Annotated

import typer

from launcher.cli.options import DryRun, Hosts, Json, StackName, consent, duration_option, open_project, open_stack
from launcher.cli.output import note, print_json, print_plan, print_table
from launcher.common.errors import Unavailable
from launcher.common.units import dollars, duration

Force = Annotated[bool, typer.Option("--force", help="End someone else's run, and give up files that fail to save.")]


def up(
    stack: StackName = None,
    force: Annotated[bool, typer.Option("--force", help="Replace machines whose files fail to save.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Create the machines, in the first of the stack's zones that has them free.

    It also starts stopped machines, replaces preempted ones, and picks up after an interrupted update.

    \b
    Example:
      tpus up -s v4-32
    """
    from launcher.stacks.up import plan_up, up_base_or_compute

    if dry_run:
        print_plan(plan_up(open_stack(stack), consent(force)))
    else:
        up_base_or_compute(open_stack(stack), consent(force))


def down(stack: StackName = None, force: Force = False, dry_run: DryRun = False) -> None:
    """Destroy the machines, and check with the cloud that none is left.

    It first lets a running job save, and asks before it ends someone else's. Runs and costs stay in the bucket.

    \b
    Example:
      tpus down -s v4-32
    """
    from launcher.stacks.down import plan_down, take_down

    chosen = open_stack(stack, fresh=True)
    if dry_run:
        print_plan(plan_down(chosen, consent(force)))
    else:
        take_down(chosen, consent(force))


def list_(
    project: Annotated[str | None, typer.Option(help="A GCP project. Default: those of the stacks.")] = None,
    stack: Annotated[str | None, typer.Option("--stack", "-s", metavar="STACK", help="Only this stack's.")] = None,
    as_json: Json = False,
) -> None:
    """List all machines, requests and groups that tpu-stacks made, and mark those that no stack owns.

    \b
    Example:
      tpus list
    """
    from launcher.common.naming import slug
    from launcher.stacks.listing import list_machines

    only = stack and slug(open_stack(stack).name)
    listing = list_machines(open_project(), project)
    machines = [machine for machine in listing.machines if not only or slug(machine.stack) == only]
    if as_json:
        print_json(machines)
    elif machines:
        rows = []
        for m in machines:
            owner = "NO STACK" if not m.owned else "yours" if m.mine else "another state"
            cost = duration(m.age_seconds), dollars(m.hourly_usd)
            rows.append([m.name, m.kind, m.accelerator or None, m.zone or None, m.state, *cost, m.stack, owner])
        print_table(["NAME", "KIND", "ACCELERATOR", "ZONE", "STATE", "AGE", "PER HOUR", "STACK", "OWNER"], rows)
    elif not listing.problems:
        note("No machines.")
    for name, mine in sorted({(m.stack, m.mine) for m in machines if not m.owned}):
        where = "" if mine else ", with the Pulumi state that made them"
        note(f"No stack owns some machines of {name}. Remove them with `tpus down -s {name}`{where}.")
    if listing.problems:
        raise Unavailable(f"The list is incomplete. {' '.join(listing.problems)}")


def scale(
    accelerator: Annotated[str, typer.Argument(help="Such as v4-64, a100x4 or local.")],
    stack: StackName = None,
    hosts: Annotated[int | None, typer.Option(metavar="N", help="The number of local hosts or GPU VMs.")] = None,
    zone: Annotated[list[str] | None, typer.Option(help="In place of the stack's zones. Repeat for more.")] = None,
    stop: Annotated[bool, typer.Option("--stop", help="Let a running job save, and stop it.")] = False,
    force: Force = False,
    dry_run: DryRun = False,
) -> None:
    """Replace the machines with another type or size, and set them up. The stack's file is changed to match.

    \b
    Example:
      tpus scale v4-64 -s v4-32
    """
    from launcher.stacks.change import plan_scale, scale_stack

    chosen = open_stack(stack, fresh=True)
    if dry_run:
        print_plan(plan_scale(chosen, accelerator, hosts, zone or (), stop, consent(force)))
    else:
        scale_stack(chosen, accelerator, hosts, zone or (), stop, consent(force))


def stop(stack: StackName = None, force: Force = False, dry_run: DryRun = False) -> None:
    """Stop the machines and keep their disks. A running job gets time to save first.

    Google stops GPU VMs, and TPUs that have one host and are neither spot nor queued.

    \b
    Example:
      tpus stop -s l4
    """
    from launcher.stacks.change import plan_stop, stop_machines

    chosen = open_stack(stack, fresh=True)
    if dry_run:
        print_plan(plan_stop(chosen, consent(force)))
    else:
        stop_machines(chosen, consent(force))


def start(stack: StackName = None, dry_run: DryRun = False) -> None:
    """Start stopped machines.

    \b
    Example:
      tpus start -s l4
    """
    from launcher.stacks.change import plan_start, start_machines

    if dry_run:
        print_plan(plan_start(open_stack(stack)))
    else:
        start_machines(open_stack(stack))


def preempt(
    stack: StackName = None,
    host: Hosts = None,
    notice: Annotated[float, duration_option("How long the job is warned before.")] = 0,
    of_slice: Annotated[int | None, typer.Option("--slice", metavar="N", help="Only the hosts of this slice.")] = None,
    dry_run: DryRun = False,
) -> None:
    """Do to a local stack what Google does to a spot pod: notice, kill, disks lost.

    \b
    Example:
      tpus preempt -s local --notice 30
    """
    from launcher.stacks.change import plan_preempt, preempt_hosts

    if dry_run:
        print_plan(plan_preempt(open_stack(stack), host, notice, of_slice))
    else:
        preempt_hosts(open_stack(stack), host, notice, of_slice)
