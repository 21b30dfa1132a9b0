"""The cluster that a config is going to give, worked out before any machine exists.

The Pulumi program declares its machines from this, and `train --up` records its run with it.
"""

import os

from msgspec.structs import replace

from launcher.base_output import Base
from launcher.bucket import open_bucket
from launcher.cluster import CloudWatcher, Cluster, Host, Lease, Price
from launcher.common import clock, naming
from launcher.common.errors import LauncherError, Released, UsageError
from launcher.common.home import local_bucket, local_secrets
from launcher.common.units import duration
from launcher.cost import ledger
from launcher.google import access
from launcher.machines import catalog
from launcher.machines.config import ComputeConfig
from launcher.machines.kinds import full_kind
from launcher.machines.settings import refuse


def _has_ended(lease: Lease, bucket: str, now: float) -> bool:
    if lease.deadline is not None and lease.deadline <= now:
        return True
    try:
        return ledger.earliest_release(open_bucket(bucket), lease, now, final=True) is not None
    except (LauncherError, OSError):  # a pull request's identity may not read the bucket
        return False


def next_lease(
    earlier: Lease | None,
    bucket: str,
    max_hours: float | None,
    expected: Lease | None = None,
    starts: float | None = None,
) -> Lease:
    """The `earlier` lease if no limit or destroy has ended it, or else a new one. It must be any `expected` one."""
    open_bucket(bucket)  # from here on, the clock is that of the bucket's cloud
    now = clock.now()
    lease = earlier if earlier and not _has_ended(earlier, bucket, now) else None
    if expected and (lease.id != expected.id if lease else _has_ended(expected, bucket, now)):
        raise Released("The stack was released or updated since this command began. Try again.")
    lease = lease or expected or Lease(id=f"{int(now):x}{os.urandom(2).hex()}", opened=now, starts=starts)
    deadline = (lease.starts or lease.opened) + max_hours * 3600 if max_hours else None
    if deadline is not None and deadline <= now:
        refuse(
            "maxHours",
            f"it counts from when the stack came up, {duration(now - lease.opened)} ago, so {max_hours:g} has passed. "
            "Raise it, or give the machines up with: tpus down",
        )
    return replace(lease, deadline=deadline)


def planned_cluster(
    config: ComputeConfig,
    stack: str,
    owner: str,
    lease: Lease,
    base: Base | None = None,
    zone: str = "",
    accelerator: str = "",
) -> Cluster:
    """Its hosts have no addresses yet. Local hosts have no `base` and no `zone`. `accelerator` is one of a list."""
    whole, config, others = config, config.variant(accelerator or config.accelerator), []
    if base:
        from launcher.machines.zones import candidates

        others = candidates(whole, base) if base.region and (whole.queued or whole.others) else []
        login = f"{naming.LOGIN}-{owner}" if config.existing else naming.LOGIN  # other stacks may use that machine too
        name, user = _name(config, config is whole, stack, owner), os.environ.get("LAUNCHER_SSH_USER") or login
        bucket, secret_store, price = base.store, base.vault, config.price(zone)
        job = f"projects/{base.project}/locations/{base.limits_region}/jobs/tpus-watcher-{owner}-{lease.id}"
        watcher = CloudWatcher(job=job, notify_secret=base.notify_secret) if base.watcher_account else None
    else:
        from launcher.machines.local import pod, sshd

        name, user, rate = str(pod.pod_folder(stack, owner)), sshd.login(), config.hourly_rate or 0.0
        bucket, secret_store = local_bucket(), local_secrets()
        price = Price(hourly=rate, on_demand=rate, date=config.price().date, source="hourlyRate")
        watcher = CloudWatcher(job="", notify_secret=f"{secret_store}-notify")
    hosts = (Host(index=i, name=naming.vm_name(name, i), address="", internal_address="") for i in range(config.hosts))
    return Cluster(
        stack=stack,
        owner=owner,
        lease=lease,
        kind=config.kind,
        accelerator=config.accelerator,
        name=name,
        hosts=tuple(hosts),
        devices=config.shape.devices,
        user=user,
        store=bucket,
        vault=secret_store,
        price=price,
        project=base.project if base else "",
        zone=zone,
        spot=config.spot,
        queued=config.queued,
        external_ips=config.external_ips,
        mount_bucket=config.mount_bucket is not False,
        idle_minutes=config.idle_minutes,
        watcher=watcher if config.watcher else None,
        slices=config.slices,
        api=config.api,
        flex_start=config.flex_start,
        existing=bool(config.existing),
        has_base=not config.bucket,
        candidates=tuple(others) if len(others) > 1 else (),
    )


def _name(config: ComputeConfig, is_first: bool, stack: str, owner: str) -> str:
    """Accelerators that wait in line together may do so in one zone, and so need different names."""
    if config.existing:
        return config.existing
    if config.queued and not is_first:
        return f"{naming.short_machine_name(stack, owner)}-{config.accelerator}"
    is_group = full_kind(config) != config.kind
    return naming.short_machine_name(stack, owner) if is_group else naming.machine_name(stack, owner)


def base_of_bucket(config: ComputeConfig, project: str | None) -> Base:
    """What stands for the base of an existing machine that has only a bucket."""
    if not (project := project or access.default_project()):
        raise UsageError(f"No Google Cloud project is set. {access.NAME_A_PROJECT}")
    return Base(project=project, region=catalog.region_of(config.zones[0]), store=f"gs://{config.bucket}")
