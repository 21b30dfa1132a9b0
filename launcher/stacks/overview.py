"""What has happened on all of a project's stacks: the runs that are open, and the latest that have ended."""

from concurrent.futures import ThreadPoolExecutor

from launcher.bucket import open_bucket
from launcher.common.records import Value
from launcher.cost.types import RunCost, StackCost
from launcher.project.root import Project
from launcher.pulumi.stack import bucket_urls
from launcher.runs import costs
from launcher.runs.status import Watch, watch_of

MOST_ENDED = 10


class RunRow(Value, frozen=True, kw_only=True):
    run: str
    stack: str
    state: str
    detail: str
    step: int | None
    loss: str | None
    preemptions: int
    usd: float | None
    due: float | None  # for a run that is queued
    ended: float | None
    watch: Watch | None  # None once nothing is left for a watcher to do, and behind others in a queue


class Overview(Value, frozen=True, kw_only=True):
    runs: tuple[RunRow, ...]  # those that have ended, oldest first, then those under way, then the queue
    billing: tuple[StackCost, ...]  # the stacks whose machines bill now
    notes: tuple[str, ...]


def overview(project: Project) -> Overview:
    buckets = [open_bucket(url) for url in bucket_urls(project)]
    report, stored = costs.cost_and_runs(project, buckets)
    by_name = {(history.spec.run, history.spec.cluster.stack): (bucket, history) for bucket, history in stored}

    def row(run: RunCost) -> RunRow:
        bucket, history = by_name[run.run, run.stack]
        submission = history.submission
        problem = submission.closed.problem if submission.closed else ""
        waits_for = submission.postponed[-1].reason if submission.postponed else ""
        return RunRow(
            run=run.run,
            stack=run.stack,
            state=run.state,
            detail="; ".join(filter(None, [run.detail, problem, waits_for])),
            step=run.step,
            loss=run.loss,
            preemptions=run.preemptions,
            usd=run.usd,
            due=submission.spec.since if submission.is_waiting else None,
            ended=run.end,
            watch=None if submission.closed or run.run not in asked else watch_of(bucket, history),
        )

    def place_in_line(run: RunCost) -> tuple[str, str]:
        return by_name[run.run, run.stack][1].submission.opened.entry, run.run

    over = (run for run in report.runs if run.end is not None and not (run.removed or run.rehearsal))
    ended = sorted(over, key=lambda run: run.end or 0)
    under_way = [run for run in report.runs if run.end is None and run.state != "queued"]
    queued = sorted((run for run in report.runs if run.state == "queued"), key=place_in_line)
    first_in_line = {run.stack: run for run in reversed(queued)}.values()
    asked = {run.run for run in (*ended, *under_way, *first_in_line)}
    with ThreadPoolExecutor(8) as pool:
        rows = tuple(pool.map(row, [*ended[-MOST_ENDED:], *under_way, *queued]))
    billing = tuple(stack for stack in report.stacks if stack.leases[-1].billing_now)
    return Overview(runs=rows, billing=billing, notes=report.notes)
