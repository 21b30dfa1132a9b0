"""`up` for machines that the Pulumi program gets by sending the stored requests, or that exist already."""

from launcher.cluster import DEFER_VARIABLE, LEASE_VARIABLE, Cluster
from launcher.common.errors import LauncherError, UsageError, bookkeeping
from launcher.common.progress import log, phase
from launcher.common.records import encode
from launcher.common.steps import Step
from launcher.common.units import per_hour
from launcher.google.errors import error_type
from launcher.machines import lifecycle, machines_of
from launcher.machines.config import ComputeConfig
from launcher.pulumi.errors import PulumiFailed
from launcher.pulumi.updates import Updates


def step(updates: Updates, config: ComputeConfig, planned: Cluster, is_deferred: bool) -> Step:
    name = planned.stack
    env = {LEASE_VARIABLE: encode(planned.lease).decode()} | ({DEFER_VARIABLE: "1"} if is_deferred else {})

    def update() -> None:
        try:
            with phase(f"Preparing {name}" if is_deferred or config.existing else "Getting the machines"):
                updates.up(env)
        except PulumiFailed as error:
            kind: type[LauncherError] = UsageError if "Config key" in error.reason else error_type(error.reason)
            raise kind(error.reason) from error
        except KeyboardInterrupt:
            with bookkeeping("cancel the requests"), phase("Cancelling what waits in line"):
                machines_of(lifecycle.current(planned)).stop_waiting(for_good=False)  # a run may wait too
            log.info(
                "Interrupted. Continue with `tpus up -s %s`, or remove everything with `tpus down -s %s`.", name, name
            )
            raise

    if config.existing:
        return Step(f"use {config.existing} in {planned.zone}, which is never deleted, replaced or stopped", update)
    if is_deferred:
        return Step(f"run pulumi up for all of {name} but its machines", update)
    slices = f"{config.slices} slices of " if config.slices > 1 else ""
    places = [
        f"{slices}{it.accelerator} in {it.zone} at {per_hour(it.price.hourly)}"
        for it in planned.candidates or [planned]
    ]
    how = f"wait in line for {', and for '.join(places)}" if config.queued else f"create {', else '.join(places)}"
    return Step(f"{how}, unless the stack has machines that fit", update)
