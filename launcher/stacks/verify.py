"""Checking that the hosts can train together."""

import os

from launcher.cluster import Cluster
from launcher.common.errors import LauncherError
from launcher.common.progress import phase
from launcher.host import peers
from launcher.host.layout import RunKeys
from launcher.machines import machines_of, traits_of
from launcher.machines.connect import connect, slices_of
from launcher.options.merge import Options
from launcher.pulumi.stack import PulumiStack
from launcher.ssh.inspection import inspect, running
from launcher.stacks import setup
from launcher.stacks.checks import Check
from launcher.stacks.limits_status import check_limits
from launcher.stacks.watcher_check import check_watcher


def verify(stack: PulumiStack, options: Options | None = None) -> list[Check]:
    plan = setup.plan(stack, options)
    cluster = plan.cluster
    fleet, answers = connect(cluster, inspect(plan.packages.key))
    with fleet:
        if run := running(answers):
            raise LauncherError(f"Run {run} has the accelerators. Wait for it, or stop it with: tpus kill {run}")
        ready = setup.apply(plan, fleet, answers)
        if "jax" not in ready.packages:
            ready = setup.apply(setup.plan(stack, setup.with_jax(options or Options())), fleet, [])
        count, coordinator = len(fleet.links), f"{fleet.hosts[0].internal_address}:{answers[0]['port']}"
        slices = slices_of(cluster, fleet)
        with phase("Running a collective on every host"):
            found = fleet.all(
                "Starting JAX",
                lambda link: link.call(
                    "probe",
                    360,
                    lock=ready.lock,
                    platform=traits_of(cluster).platform,
                    arguments=[coordinator, str(count), str(link.index)],
                    variables=peers.for_slices(slices, count, link.index),
                ),
            )
        word = os.urandom(8).hex()
        keys = [f"{RunKeys('.verify').checkpoints}{word}-{index}" for index in range(count)]
        fleet.all(
            "Writing to the checkpoint location",
            lambda link: link.call(
                "write_note", store=cluster.store, key=keys[link.index], text=f"{word} {link.index}"
            ),
        )
        notes = fleet.all(
            "Reading from the checkpoint location",
            lambda link: link.call("take_note", store=cluster.store, key=keys[link.index - 1]),
        )
    platforms = sorted({host["platform"] for host in found})
    seen = sorted({host["devices"] for host in found})
    expected = cluster.devices or sum(host["local_devices"] for host in found)
    sums = sorted({host["sum"] for host in found})
    unread = [str(index) for index, note in enumerate(notes) if note != f"{word} {(index - 1) % count}"]
    joined = sorted({host["slices"] for host in found})
    across = f"a gather over all devices reached {_listed(joined)} of {cluster.slices} slices"
    hardware = f"JAX {found[0]['jax']} runs on {', '.join(platforms)} ({found[0]['device_kind']})"
    return [
        Check(
            name="platform",
            ok=platforms == [traits_of(cluster).platform],
            detail=f"{hardware}; expected {traits_of(cluster).platform}",
        ),
        Check(name="devices", ok=seen == [expected], detail=f"hosts see {_listed(seen)}; expected {expected}"),
        Check(name="collective", ok=sums == seen, detail=f"a sum of ones over all devices gave {_listed(sums)}"),
        *([Check(name="slices", ok=joined == [cluster.slices], detail=across)] if slices else []),
        Check(
            name="checkpoints",
            ok=not unread,
            detail=f"host {', '.join(unread)} missed a write"
            if unread
            else f"each host read another's write in {cluster.store}",
        ),
        *_unattended(cluster),
    ]


def _unattended(cluster: Cluster) -> list[Check]:
    """The check of the limits is what starts the cloud watcher, so without it there is nothing to wait for."""
    checks = [_limits(cluster)] if traits_of(cluster).is_cloud and cluster.has_base else []
    return [*checks, check_watcher(cluster)] if cluster.watcher and all(check.ok for check in checks) else checks


def _limits(cluster: Cluster) -> Check:
    held = check_limits(cluster)(machines_of(cluster).observe())
    detail = " ".join([*held.failures, *held.unchecked]) or "the cloud's check of them has shown no fault"
    return Check(name="limits", ok=not held.failures, detail=detail)


def _listed(numbers: list[int]) -> str:
    return " or ".join(map(str, numbers))
