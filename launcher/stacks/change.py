"""Stopping, starting, scaling and preempting the machines of a stack that is up."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from launcher.bucket import open_bucket
from launcher.cluster import Cluster, HostChoice, MachineState
from launcher.common import clock
from launcher.common.errors import StackNotUp, UsageError, bookkeeping
from launcher.common.phrases import named_hosts
from launcher.common.progress import log
from launcher.common.steps import Step, describe, perform
from launcher.common.units import per_hour
from launcher.cost import ledger, metering
from launcher.machines import lifecycle, machines_of, traits_of
from launcher.machines.settings import Settings
from launcher.pulumi import stack_file
from launcher.pulumi.stack import PulumiStack
from launcher.runs.ownership import UNASKED, Consent
from launcher.stacks.config import compute_config, with_changes
from launcher.stacks.ending import cancel_steps
from launcher.stacks.latest_run import LatestRun
from launcher.stacks.up import ComputeUpdate, bring_up, log_up, plan_up

SHAPE_KEYS = ("machineType", "gpuType", "gpuCount")  # they describe the old accelerator


def _present(stack: PulumiStack) -> Cluster:
    cluster = stack.cluster()
    if machines_of(cluster).observe().state is MachineState.MISSING:
        raise StackNotUp(f"The machines of {stack.name} are gone. Create them with: tpus up -s {stack.name}")
    return cluster


def _stop_steps(stack: PulumiStack, consent: Consent) -> Iterator[Step]:
    cluster = _present(stack)
    machines_of(cluster).check_stoppable()
    if run := (yield from cancel_steps(stack, cluster, "tpus stop", consent)):
        yield from run.save_steps("tpus stop", consent.force, keeps_disks=True)
    text = f"stop the machines of {stack.name}, keeping their disks"
    yield Step(text, partial(lifecycle.stop_machines, cluster), f"Stopping {stack.name}")


def plan_stop(stack: PulumiStack, consent: Consent = UNASKED) -> list[str]:
    return describe(_stop_steps(stack, consent))


def stop_machines(stack: PulumiStack, consent: Consent = UNASKED) -> None:
    perform(_stop_steps(stack, consent))
    billed = " Its disks still bill." if traits_of(stack.cluster()).keeps_disk else ""
    log.info("%s is stopped.%s Start it with: tpus start -s %s", stack.name, billed, stack.name)


def _start_steps(stack: PulumiStack) -> Iterator[Step]:
    """Yields nothing if a limit has ended the lease or the machines lost their disks, since then only `up` helps."""
    cluster = _present(stack)
    machines, bucket = machines_of(cluster), open_bucket(cluster.store)
    machines.check_stoppable()
    observed = machines.observe()
    lost = observed.state is MachineState.PREEMPTED and not machines.can_be_started(observed)
    if lost or ledger.earliest_release(bucket, cluster.lease, clock.now(), final=True):
        return

    def boot() -> None:
        lifecycle.update_ledger(cluster, observed)
        machines.start()
        with bookkeeping("record what the machines cost"):
            metering.note(bucket, cluster, clock.now(), 1.0, "started")
        metering.unpause(bucket, cluster.lease)
        log_up(cluster)

    price = per_hour(cluster.price.hourly)
    yield Step(f"start the stopped machines of {stack.name}, at {price}", boot, f"Starting {stack.name}")


def plan_start(stack: PulumiStack) -> list[str]:
    return describe(_start_steps(stack)) or plan_up(stack)


def start_machines(stack: PulumiStack) -> Cluster:
    steps = list(_start_steps(stack))
    perform(steps)
    return stack.cluster() if steps else bring_up(stack)


def _scaled(stack: PulumiStack, changes: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The settings after the changes, checked, and the keys that they drop."""
    settings = stack.settings()
    dropped = [key for key in SHAPE_KEYS if key in Settings(settings["config"])]
    scaled = with_changes(settings, {**changes, **dict.fromkeys(dropped)})
    if compute_config(stack, scaled).is_cloud != compute_config(stack, settings).is_cloud:
        raise UsageError("A stack cannot move between this computer and the cloud. Use another stack for that.")
    return scaled, dropped


def _scale_steps(
    stack: PulumiStack, accelerator: str, hosts: int | None, zones: Sequence[str], stop_run: bool, consent: Consent
) -> tuple[list[Step], dict[str, Any]]:
    stack.project.check_program()
    if existing := compute_config(stack, stack.settings()).existing:
        raise UsageError(f"{existing} was not made by {stack.name}, which cannot resize it. Use another stack.")
    wanted = {"accelerator": accelerator, "hosts": "" if hosts is None else str(hosts), "zones": ",".join(zones)}
    changes = {key: value for key, value in wanted.items() if value or key == "accelerator"}
    scaled, dropped = _scaled(stack, changes)
    config = compute_config(stack, scaled)
    if config.is_cloud:
        from launcher.machines.zones import allowed_zones

        allowed_zones(config, stack.base(config.base))
    steps: list[Step] = []
    if (cluster := stack.state().cluster) and (run := LatestRun.on(stack, lifecycle.current(cluster))):
        if run.is_running and not stop_run:
            raise UsageError(
                f"The machines are in use by {run.label}. Wait for it, or let it save and stop by adding --stop."
            )
        if run.is_running:  # else runs that are queued for later get the new machines
            steps += cancel_steps(stack, run.cluster, "tpus scale", consent)
        steps += run.save_steps("tpus scale", consent.force)
    text = f"set {', '.join(f'{key} to {value}' for key, value in changes.items())} in {stack.config_file}"
    return [*steps, Step(text, partial(stack_file.edit, stack.config_file, changes | dict.fromkeys(dropped)))], scaled


def plan_scale(
    stack: PulumiStack, accelerator: str, hosts: int | None, zones: Sequence[str], stop_run: bool, consent: Consent
) -> list[str]:
    steps, scaled = _scale_steps(stack, accelerator, hosts, zones, stop_run, consent)
    return [*describe([*steps, *ComputeUpdate(stack, scaled).steps()]), "set the new hosts up"]


def scale_stack(
    stack: PulumiStack, accelerator: str, hosts: int | None, zones: Sequence[str], stop_run: bool, consent: Consent
) -> Cluster:
    """Replace the machines by others. The stack's file changes too, so that the next `pulumi up` agrees."""
    from launcher.stacks.setup import setup

    perform(_scale_steps(stack, accelerator, hosts, zones, stop_run, consent)[0])
    cluster = bring_up(stack, protect_run=False)
    setup(stack)
    return cluster


def _preempt_steps(stack: PulumiStack, hosts: HostChoice, notice: float, of_slice: int | None) -> Iterator[Step]:
    from launcher.machines.connect import hosts_of

    machines = machines_of(cluster := stack.cluster())
    alive = machines.preemptible_hosts()
    if of_slice is not None:
        if hosts is not None or not 0 <= of_slice < cluster.slices:
            raise UsageError(f"Give --slice a number from 0 to {cluster.slices - 1}, and leave --host out.")
        hosts = range(of_slice * cluster.hosts_per_slice, (of_slice + 1) * cluster.hosts_per_slice)
    chosen = [index for index in hosts_of(cluster, hosts) if index in alive]
    if not chosen:
        raise StackNotUp(f"No such host of {stack.name} is running. Bring them back with: tpus up -s {stack.name}")
    names = named_hosts(chosen)

    def take() -> None:
        machines.preempt(chosen, notice)
        log.info("Preempted %s of %s.", names, stack.name)

    if notice:
        yield Step(f"give {names} {notice:g} s of notice")
    waiting = f"Giving {names} {notice:g} s of notice" if notice else ""
    yield Step(f"kill every process of {names}, and erase the disks", take, waiting)


def plan_preempt(
    stack: PulumiStack, hosts: HostChoice = None, notice: float = 0, of_slice: int | None = None
) -> list[str]:
    return describe(_preempt_steps(stack, hosts, notice, of_slice))


def preempt_hosts(stack: PulumiStack, hosts: HostChoice = None, notice: float = 0, of_slice: int | None = None) -> None:
    """Do to a local stack what Google does to a spot pod. `hosts` None means all."""
    perform(_preempt_steps(stack, hosts, notice, of_slice))
