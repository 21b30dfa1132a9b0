"""Finding a run, and bringing its record up to date."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from launcher.bucket import open_bucket
from launcher.bucket.base import Bucket
from launcher.cluster import Cluster
from launcher.common.errors import LauncherError, StackNotUp, Unavailable, UsageError, bookkeeping, suggestion
from launcher.common.meanwhile import meanwhile
from launcher.common.progress import phase
from launcher.history.claims import holder, latest_run
from launcher.history.journal import Journal, histories, open_journal, run_names
from launcher.history.queue import RunQueue
from launcher.history.rehearsals import is_rehearsal
from launcher.history.state import History
from launcher.history.status import HostView
from launcher.project.root import Project
from launcher.pulumi.stack import PulumiStack, bucket_urls
from launcher.runs import notify
from launcher.runs.decide import timeouts_for
from launcher.runs.driver import StackDriver
from launcher.runs.observer import view_hosts
from launcher.runs.watcher import Watcher


class Session:
    """One run's journal, its hosts and a watcher for it. Nothing connects until it is needed."""

    def __init__(self, project: Project, journal: Journal, driver: StackDriver | None = None) -> None:
        self.journal, self.bucket, self.name = journal, journal.bucket, journal.run
        self.project, self.driver = project, driver or StackDriver(journal.history.spec.cluster)
        self.driver.after_destroy = partial(_clear_pulumi_state, project)
        self.timeouts = timeouts_for(self.driver.cluster)
        self.watcher = Watcher(self.driver, journal, self.timeouts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.watcher.leave()
        self.driver.close()
        notify.flush()

    @property
    def history(self) -> History:
        return self.journal.history

    def settle(self, timeout: float = 0) -> History:
        """Record the verdict of a job that ended with no watcher alive. It starts and stops nothing."""
        if not self.history.submission.closed:
            self.watcher.catch_up(timeout, passive=True)
        return self.history

    def settle_while[T](self, read: Callable[[History], T]) -> T:
        """Settle the run, and meanwhile `read` more about it. It is read again if settling made a change."""
        before, asked_at = History(self.history.events), self.watcher.observer.asked_at
        early = meanwhile(partial(read, before))
        is_same = self.settle().events == before.events and self.watcher.observer.asked_at == asked_at
        return early.result() if is_same else read(self.history)

    def host_views(self) -> tuple[HostView, ...]:
        """Each host's part in the latest attempt, as of now. For one that has ended, the bucket alone is asked."""
        if not self.history.attempts:
            return ()
        attempt = self.history.attempts[-1]
        answers = {} if attempt.ended else self.driver.poll(self.name, attempt.number)
        return view_hosts(self.bucket, attempt, answers, self.watcher.clock.now())


def _clear_pulumi_state(project: Project, cluster: Cluster) -> None:
    """Only tidying: nothing bills any more, and the next `up` is right whether or not this works."""
    from launcher.pulumi.updates import Updates, applied_settings

    if project.has_own_program:
        return
    with bookkeeping(f"clear Pulumi's state, which `tpus down -s {cluster.stack}` does"):
        stack = PulumiStack(project, cluster.stack)
        state = stack.state()
        if state.lease and state.lease.id == cluster.lease.id:
            with phase("Clearing Pulumi's state"):
                Updates(stack, applied_settings(stack, state), state.salt).destroy()


def find_run(project: Project, stack_name: str | None = None, run: str | None = None) -> Session:
    """The named run, wherever it is; by default the stack's latest; with no stack up or chosen, the latest of all."""
    try:
        stack = PulumiStack.select(project, stack_name)
        bucket = open_bucket(stack.bucket_url())
    except LauncherError as error:
        if stack_name and not (run and isinstance(error, StackNotUp)):  # another computer's state may have made it
            raise
    else:
        if run is None:
            return Session(project, _default_run(stack, bucket))
        journal = open_journal(bucket, run) if stack_name else Journal(bucket, run)
        if journal.history.events or journal.refresh().events:
            return Session(project, journal)
    buckets = [open_bucket(url) for url in bucket_urls(project)]
    if run is None:
        runs = [(history, bucket) for bucket in buckets for history in histories(bucket)]
        if not (real := [found for found in runs if not is_rehearsal(found[0].spec)]):
            rehearsed = " Name a rehearsal's run to see it. List those with: tpus runs --rehearsals" if runs else ""
            raise UsageError("There has been no run." + (rehearsed or " Start one with: tpus train"))
        history, bucket = max(real, key=lambda found: found[0].submission.opened.at)
        return Session(project, open_journal(bucket, history.spec.run))
    for bucket in buckets:
        if (journal := Journal(bucket, run)).refresh().events:
            return Session(project, journal)
    hint = suggestion(run, [name for bucket in buckets for name in run_names(bucket)])
    raise UsageError(f"There is no run {run}.{hint} List runs with: tpus runs")


def start_finding_latest_run(stack: PulumiStack) -> Callable[[Bucket, str], str | None]:
    """A `latest_run` that is asked in advance, where the stack was last seen, while the caller reads the stack."""
    if not (url := stack.known_bucket_url()):
        return latest_run
    early = meanwhile(partial(latest_run, *(guess := (open_bucket(url), stack.owner))))
    return lambda bucket, owner: early.result() if (bucket, owner) == guess else latest_run(bucket, owner)


def _default_run(stack: PulumiStack, bucket: Bucket) -> Journal:
    """The run that has the stack, else the next in its queue, else the last that had it."""
    latest = latest_run(bucket, stack.owner)
    journal = open_journal(bucket, latest) if latest else None
    if journal is None or journal.history.submission.closed:
        with suppress(Unavailable):  # reading runs takes no role on the requests bucket
            if waiting := RunQueue.of(bucket.url, stack.owner).waiting():
                return open_journal(bucket, waiting[0].spec.run)
    if journal is None:
        raise UsageError(f"Stack {stack.name} has had no run. Start one with: tpus train -s {stack.name}")
    return journal


def active_run(stack: PulumiStack) -> str | None:
    """The stack's run, unless it has finished."""
    bucket = open_bucket(stack.bucket_url())
    run = holder(bucket, stack.owner)
    if run is None:
        return None
    with Session(stack.project, open_journal(bucket, run)) as session:
        return None if session.history.submission.finished or session.settle().submission.finished else run
