"""Starting a run. It is recorded with its budget before anything bills, and from then on its watcher does everything.

The command line, the API, sweeps and rehearsals all start runs here, and --dry-run prints these same steps.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from launcher.bucket import open_bucket
from launcher.cloud_watcher import code
from launcher.cluster import GONE, Cluster
from launcher.common import clock, units
from launcher.common.errors import InUse, LauncherError, Unavailable
from launcher.common.meanwhile import meanwhile
from launcher.common.phrases import command_line, files_of_size
from launcher.common.progress import log
from launcher.common.steps import Step, describe, perform
from launcher.cost import ledger
from launcher.history.claims import holder
from launcher.history.events import Spec
from launcher.history.journal import Journal
from launcher.history.queue import RunQueue, entry_name
from launcher.host.limits import SAVE_MARGIN
from launcher.machines import machines_of, traits_of
from launcher.machines.connect import require_ready
from launcher.project import packages
from launcher.runs import notify
from launcher.runs.driver import StackDriver
from launcher.runs.session import Session, active_run
from launcher.train import queueing
from launcher.train.earlier_run import EarlierRun
from launcher.train.plan import LaunchPlan, budget_for, name_taken, spec_of, upload_code

if TYPE_CHECKING:
    from launcher.stacks.up import ComputeUpdate


class _NotInQueue(Exception):
    """The run's entry could not be written. It wraps the cause, which the watcher would wait out as an outage."""


def plan_start(plan: LaunchPlan) -> list[str]:
    return describe(_Start(plan).steps())


def start(plan: LaunchPlan) -> Session:
    """Return once the job has started on every host, or the run has ended without that, or is left in the queue.

    An error or an interruption on the way cancels the run, and under --down tears the stack down.
    """
    starting = _Start(plan)
    try:
        starting.perform()
    except BaseException as error:
        starting.abandon(error)
        raise
    assert starting.session
    return starting.session


def _add_entry(session: Session, name: str, urls: dict[str, str]) -> None:
    cluster = session.driver.cluster
    try:
        session.watcher.attend()
        with nullcontext() if cluster.watcher else suppress(Unavailable):  # an old base has no bucket for entries
            if cluster.has_base:
                session.driver.queue.add(queueing.new_entry(cluster, name, 0, [session.name], urls))
    except (LauncherError, OSError) as error:
        raise _NotInQueue(error) from error


class _Start:
    def __init__(self, plan: LaunchPlan) -> None:
        self.plan, self.stack, self.options = plan, plan.stack, plan.options
        self.driver: StackDriver | None = None
        self.update: ComputeUpdate | None = None
        self.session: Session | None = None
        self.is_to_undo = plan.options.down and not plan.is_queued  # a start that fails takes the stack down
        self.unfinished = ExitStack()  # leaving it waits for the writes that go on in the background
        self.earlier_run = EarlierRun(plan, self.unfinished)

    def perform(self) -> None:
        try:
            with self.unfinished:
                perform(self.steps())
        except _NotInQueue as error:
            raise error.args[0] from None

    def steps(self) -> Iterator[Step]:
        plan, options, run = self.plan, self.options, self.plan.run
        self.since = clock.now()
        if plan.cluster:
            self._check_watcher(plan.cluster)
        if plan.sources:
            tree = plan.sources.tree
            yield Step(f"sync {files_of_size(len(tree.entries), tree.size)} from {tree.root}", self._sync)
        else:
            yield Step(f"take the code and packages that run {run} had", self._sync)
        for each in plan.datasets if options.data and not self.plan.uploaded else ():  # only in a dry run
            yield Step(f"give the job {each.source} as {each.path}, uploading what the bucket lacks of it")
        budget = f", with a budget of {units.dollars(options.max_cost)}" if options.max_cost else ""
        if plan.is_queued:
            wait = max(0, options.start_at - time.time()) if options.start_at else 0  # by the clock that the user sees
            admission = queueing.Admission(self.stack, options.up, clock.now() + wait)
            self._check_watcher(admission.cluster)
            self.is_to_undo = options.down and admission.update is not None
            yield from admission.steps()
            when = f" for {units.instant(options.start_at)}" if options.start_at else ""
            yield Step(f"queue run {run} on {self.stack.name}{when}{budget}", partial(self._enqueue, admission))
        else:
            yield Step(f"check that no other run has {self.stack.name}", lambda: self.earlier_run.close(self.driver))
            if options.up:
                from launcher.stacks.up import ComputeUpdate

                self.update = ComputeUpdate(self.stack)
                self._check_watcher(self.update.cluster)
                yield from self.update.preparations()
            yield Step(f"record run {run}{budget}", self._record)
        yield from (Step(text) for text in self._what_the_watcher_does())

    def _what_the_watcher_does(self) -> Iterator[str]:
        if self.session:  # it has done so, and only a dry run needs the words
            return
        plan, options, policy = self.plan, self.options, self.plan.policy
        if plan.is_queued:
            yield "wait for its turn, and then for machines if the stack has none"
        elif self.update:
            yield from describe(self.update.steps())
        elif plan.cluster and policy.preemptions and machines_of(plan.cluster).observe().state in GONE:
            yield f"replace the machines of {self.stack.name}, which were preempted"
        if plan.sources:
            yield f"install {packages.describe(plan.sources.packages)} on hosts that lack them"
        if options.secrets:
            yield f"have each host fetch {', '.join(options.secrets)}"
        yield from (f"run on each host that has not yet done so: {line}" for line in options.setup)
        verb = "resume" if plan.earlier else "start"
        yield f"{verb} run {plan.run} on every host of {self.stack.name}: {command_line(plan.command)}"
        yield f"recover from up to {policy.preemptions} preemptions and {policy.restarts} crashes"
        if options.max_cost:
            yield f"save and release the machines once they have cost {units.dollars(options.max_cost)}"
        if options.down:
            yield f"destroy {self.stack.name} once logs and outputs are in the bucket, and no queued run needs it"
        if options.collect:
            yield f"collect {' '.join(options.collect)}"

    def _sync(self) -> None:
        """Machines that are already up are checked during the upload."""
        if self.options.up or self.plan.is_queued:
            self.plan = upload_code(self.plan)
            return
        cluster = self.plan.cluster or self.stack.cluster()
        self.driver = StackDriver(cluster, current=True)
        self.driver.inspect_early(self.plan.packages(traits_of(cluster).platform).key)
        self.earlier_run.look_early()
        replaceable = meanwhile(machines_of(cluster).check_replaceable)
        watcher_code = meanwhile(partial(code.upload, cluster))
        self.plan = upload_code(self.plan)
        watcher_code.exception()  # the run's entry needs it, and raises any error again
        if self.plan.policy.preemptions:
            replaceable.result()

    def _check_watcher(self, cluster: Cluster) -> None:
        if cluster.watcher is None and (self.options.queue or (self.plan.detach and self.options.down)):
            self.is_to_undo = False
            queueing.require_watcher(cluster, "--queue" if self.options.queue else "--down with --detach")

    def _free_journal(self, cluster: Cluster) -> Journal:
        journal = Journal(open_bucket(cluster.store), self.plan.run)
        if self.plan.has_history:  # else it is new, or its first event cannot be written
            history = journal.refresh()
            if not (history.is_name_free or (self.plan.earlier and history.submission.closed)):
                raise name_taken(journal)
        return journal

    def _open(self, driver: StackDriver, journal: Journal, spec: Spec, **how: Any) -> Session:
        session = Session(self.stack.project, journal, driver)
        session.watcher.attends = not self.plan.detach
        try:
            if not session.watcher.open(spec, **how):
                raise name_taken(journal)
        finally:
            if journal.history.events and journal.history.watcher == session.watcher.presence.id:
                self.session = session
        return session

    def _record(self) -> None:
        """Then the watcher gets the machines, prepares them and starts the job."""
        if self.update:
            self.driver = StackDriver(self.update.cluster, current=True, up=self.update.apply)
        assert self.driver
        cluster = self.driver.cluster
        is_ready = not self.update and (self.driver.answered_early() or self._are_ready(cluster))
        urls, name = notify.checked_urls(cluster.vault, self.options.notify), entry_name(0)
        spec = spec_of(self.plan, cluster, self.since, budget_for(self.options.max_cost, cluster))
        journal = self._free_journal(cluster)
        if is_ready:  # any other run has its entry before machines are made for it
            self.unfinished.enter_context(journal.overlapping())
        session = self._open(self.driver, journal, spec, is_ready=is_ready, entry=name)
        journal.alongside(partial(_add_entry, session, name, urls))
        session.watcher.executor.free_after = self.earlier_run.free_after()
        session.watcher.watch(done=lambda: bool(session.history.submission.attempts))

    def _enqueue(self, admission: queueing.Admission) -> None:
        cluster, due = admission.cluster, admission.due
        urls, name = notify.checked_urls(cluster.vault, self.options.notify), entry_name(due)
        spec = spec_of(self.plan, cluster, due, budget_for(self.options.max_cost, cluster))
        session = self._open(StackDriver(cluster), self._free_journal(cluster), spec, entry=name, queued=True)
        session.watcher.attend()
        admission.add(queueing.new_entry(cluster, name, due, [spec.run], urls))
        if self.options.start_at:
            log.info("Run %s is queued for %s.", spec.run, units.instant(self.options.start_at))

        def has_started() -> bool:
            if session.history.submission.queued and not cluster.watcher and clock.now() >= due:
                with suppress(Unavailable):
                    active_run(self.stack)  # nobody else records that the run before has ended
            return bool(session.history.submission.attempts)

        if not (self.plan.detach and cluster.watcher):
            session.watcher.watch(done=has_started)

    def _are_ready(self, cluster: Cluster) -> bool:
        """False for machines that were preempted, which the watcher replaces. It raises where the user has to act."""
        observed = machines_of(cluster).observe()
        may_replace = observed.state in GONE and self.plan.policy.preemptions
        if may_replace and not ledger.earliest_release(open_bucket(cluster.store), cluster.lease, clock.now()):
            return False
        require_ready(cluster, observed)
        return True

    def abandon(self, error: BaseException) -> None:
        if session := self.session:
            from launcher.runs.cancel import cancel

            with session, suppress(LauncherError, KeyboardInterrupt):
                if self.options.down or not session.history.submission.attempts:  # its watcher then tears down
                    cancel(session, SAVE_MARGIN, how="Ctrl-C" if isinstance(error, KeyboardInterrupt) else "an exit")
            if session.history.submission.closed:
                return
        elif self.driver:
            self.driver.close()
        if self.is_to_undo and not isinstance(error, InUse) and not self._is_anothers():
            from launcher.stacks.down import take_down

            log.info("The run did not start, so %s is torn down.", self.stack.name)
            try:
                take_down(self.stack)
            except LauncherError as also:
                raise LauncherError(f"{error}\nThe teardown failed too: {also}") from error

    def _is_anothers(self) -> bool:
        """Whether another run waits for the stack, or has it, which it does until it has saved its files."""
        active_run(self.stack)  # records the verdict of one that has ended unwatched
        ours = self.session.name if self.session else None
        queue = RunQueue.of(self.stack.bucket_url(), self.stack.owner)
        others = {holder(queue.data, queue.owner), *(history.spec.run for history in queue.waiting())}
        return bool(others - {None, ours})
