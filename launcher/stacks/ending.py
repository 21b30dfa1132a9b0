"""Ending a stack's runs before its machines are taken away: first those that wait, so that none of them starts."""

from collections.abc import Generator
from functools import partial

from launcher.cluster import Cluster
from launcher.common import clock
from launcher.common.errors import bookkeeping
from launcher.common.phrases import counted, shortened
from launcher.common.progress import log
from launcher.common.steps import Step
from launcher.common.user import user_at_computer
from launcher.history.queue import RunQueue
from launcher.pulumi.stack import PulumiStack
from launcher.runs.ownership import Consent, check_may_end, other_owner
from launcher.stacks.latest_run import LatestRun


def cancel_steps(
    stack: PulumiStack, cluster: Cluster | None, command: str, consent: Consent
) -> Generator[Step, None, LatestRun | None]:
    """Ask about other people's runs, and empty the queue. Returns the run that is left to stop or to save.

    `command` is what the user typed. A bucket that cannot be read must not keep machines billing.
    """
    run, waiting = LatestRun.if_readable(stack, cluster), []
    with bookkeeping("look at the stack's queue"):
        waiting = [each.spec for each in RunQueue.of(cluster.store, cluster.owner).waiting()] if cluster else []
    yield from run.consent_steps(consent) if run else ()
    for owner, spec in {other_owner(spec, stack.project): spec for spec in waiting}.items():
        if owner and not consent.force:
            text = f"ask before cancelling the queued run {spec.run}, which {owner} started"
            yield Step(text, partial(check_may_end, spec, stack.project, consent))
    if not (cluster and (waiting or (run and run.journal.history.spec.sweep))):
        return run
    names = shortened([spec.run for spec in waiting], 5) if waiting else "what is left of its sweep"
    yield Step(f"take {names} out of the queue of {stack.name}", partial(_cancel, cluster, command))
    return LatestRun.if_readable(stack, cluster)  # the next one may have begun meanwhile


def _cancel(cluster: Cluster, command: str) -> None:
    with bookkeeping("cancel the queued runs"):
        reason = f"{user_at_computer()} ended it with {command}"
        if cancelled := RunQueue.of(cluster.store, cluster.owner).abandon(reason, clock.now()):
            log.info("Cancelled %s: %s.", counted(len(cancelled), "queued run"), shortened(cancelled, 5))
