"""`reset`: freeing accelerators that a stray process holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from launcher.cluster import HostChoice
from launcher.common.phrases import counted, named_hosts
from launcher.common.progress import log, phase
from launcher.common.records import Value
from launcher.interactive.workdir import connect_and_ask
from launcher.machines import traits_of
from launcher.machines.connect import hosts_of
from launcher.pulumi.stack import PulumiStack
from launcher.ssh.inspection import running
from launcher.ssh.stream import ask


class Holder(Value, frozen=True, kw_only=True):
    host: int
    pid: int
    started: int  # in clock ticks since boot; tells the process from a later one with its id
    user: str
    command: str
    devices: tuple[str, ...]
    ours: bool  # a job, exec, repl or debug started it


class ResetPlan(Value, frozen=True, kw_only=True):
    holders: tuple[Holder, ...]
    run: str | None  # a run that has not ended
    unseen: tuple[int, ...]  # hosts where, for lack of sudo, only the login's own processes could be looked at
    spared: tuple[Holder, ...] = ()  # other people's, on a machine that is not the stack's own; they are never ended

    @property
    def endable(self) -> list[Holder]:
        return [holder for holder in self.holders if holder not in self.spared]

    @property
    def foreign(self) -> list[Holder]:
        return [holder for holder in self.endable if not holder.ours]

    def steps(self) -> list[str]:
        planned = [f"ask, then cancel run {self.run} as `tpus kill` does"] if self.run else []
        for each in self.endable:
            asking = "" if each.ours else "ask, then "
            planned.append(f"{asking}end process {each.pid} of {each.user} on host {each.host}: {each.command}")
        return [*planned, "remove libtpu's lock file, where there is one and nothing holds the chips"]


class ResetResult(Value, frozen=True, kw_only=True):
    ended: tuple[Holder, ...]
    left: tuple[Holder, ...]  # these still hold devices
    cancelled: str | None = None
    spared: str | None = None  # a run that was left running, so that nothing at all was ended


def _holders(answers: Mapping[int, Any]) -> tuple[Holder, ...]:
    return tuple(
        Holder(host=host, **{**found, "devices": tuple(found["devices"])})
        for host, answer in answers.items()
        for found in answer["holders"]
    )


def plan(stack: PulumiStack, hosts: HostChoice = None) -> ResetPlan:
    """Looks, and changes nothing."""
    cluster = stack.cluster()
    chosen = hosts_of(cluster, hosts)
    fleet, answers = connect_and_ask(cluster, chosen, "Listing processes", "holders.free", to_end=[], platform=None)
    with fleet:
        jobs = fleet.all("Listing processes", lambda link: link.call("inspect"), chosen)
    unseen = tuple(host for host, answer in answers.items() if not answer["everyone"])
    if unseen:
        log.warning("sudo does not work on %s, so other users' processes cannot be seen there.", named_hosts(unseen))
    holders, is_shared = _holders(answers), not traits_of(cluster).is_ours
    spared = tuple(each for each in holders if is_shared and not (each.ours and each.user == cluster.user))
    return ResetPlan(holders=holders, run=running(jobs), unseen=unseen, spared=spared)


def _question(stack: PulumiStack, run: str) -> str:
    from launcher.runs.ownership import other_owner
    from launcher.runs.session import find_run

    with find_run(stack.project, stack.reference, run) as session:
        owner = other_owner(session.history.spec, stack.project)
    return f"Run {run} has not ended.{f' It was started by {owner}.' if owner else ''} Cancel it?"


def reset(
    stack: PulumiStack,
    hosts: HostChoice = None,
    *,
    confirm: Callable[[str], bool] = lambda question: False,
    planned: ResetPlan | None = None,
) -> ResetResult:
    """End what the launcher left behind. A live run, and other processes, are ended only if `confirm` says yes."""
    planned, cluster = planned or plan(stack, hosts), stack.cluster()
    if planned.run and not confirm(_question(stack, planned.run)):
        return ResetResult(ended=(), left=planned.holders, spared=planned.run)
    to_end: Sequence[Holder] = planned.endable
    if (count := len(planned.foreign)) and not confirm(
        f"End the {counted(count, 'process', 'processes')} that the launcher did not start?"
    ):
        to_end = [holder for holder in planned.endable if holder.ours]
    if planned.run:  # cancel it first, since its watcher would take a killed job for a crash and might restart it
        from launcher.runs.cancel import cancel
        from launcher.runs.session import find_run

        with find_run(stack.project, stack.reference, planned.run) as session:
            cancel(session, close=False, how="tpus reset")
    chosen = hosts_of(cluster, hosts)
    fleet, _ = connect_and_ask(cluster, chosen, "Connecting", "workdir.find", choice="home")
    with fleet, phase("Freeing the accelerators"):
        answers = fleet.all(
            "Freeing the accelerators",
            lambda link: ask(
                link,
                "holders.free",
                to_end=[[each.pid, each.started] for each in to_end if each.host == link.index],
                platform=traits_of(cluster).platform,
            ),
            chosen,
        )
    left = _holders(dict(zip(chosen, answers, strict=True)))
    alive = {(each.host, each.pid) for each in left}
    ended = tuple(each for each in to_end if (each.host, each.pid) not in alive)
    return ResetResult(ended=ended, left=left, cancelled=planned.run)
