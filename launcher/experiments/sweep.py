"""Running a sweep: putting its runs in the queues of its stacks, following them, and removing every copy.

Which run comes next, and its share of the budget, is decided by each stack's watcher in `runs/turns.py`. So the sweep
goes on the same way if this process dies.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec

from launcher.bucket import open_bucket
from launcher.common import clock
from launcher.common.errors import LauncherError, Unavailable
from launcher.common.progress import log
from launcher.common.steps import perform
from launcher.common.user import user_at_computer
from launcher.cost import ledger, report
from launcher.experiments.copies import forget
from launcher.experiments.results import SweepResult, TrialResult
from launcher.experiments.sweep_plan import SweepPlan, Trial
from launcher.experiments.worker import Worker
from launcher.history.claims import holding
from launcher.history.events import Aborted, Opened, Started
from launcher.history.journal import Journal
from launcher.history.presence import BEAT_EVERY, Presence
from launcher.history.queue import Entry, RunQueue, entry_name
from launcher.history.state import History
from launcher.host.limits import SAVE_MARGIN
from launcher.pulumi.stack import PulumiStack
from launcher.runs import cost_audit, follow, notify
from launcher.runs.cancel import cancel
from launcher.runs.collect import collect
from launcher.runs.session import Session
from launcher.stacks.down import take_down
from launcher.train import lifetime, queueing
from launcher.train import plan as launch_plan

POLL = 0.1  # seconds


class Sweep:
    def __init__(self, plan: SweepPlan) -> None:
        self.plan, self.bucket = plan, open_bucket(plan.stack.bucket_url())
        self.stacks: list[PulumiStack] = []
        self.entry = ""  # its name in their queues
        self.attendances: list[Presence] = []
        self.workers: list[Worker] = []
        self.is_handed_over = False  # to the cloud watchers
        self.uncollected: dict[str, str] = {}
        self.pool = ThreadPoolExecutor(len(plan.suffixes) or 1)

    def run(self) -> SweepResult:
        """It raises if a copy may still bill. After an interruption, `result` tells how far the runs got."""
        plan = self.plan
        uploaded = launch_plan.upload_code(plan.trials[0].plan)
        with lifetime.guaranteed(self._end), clock.Clock().every(BEAT_EVERY, self._attend):
            for suffix in plan.suffixes:
                self.stacks.append(plan.stack.copy(suffix, plan.settings))
            self.stacks = self.stacks or [plan.stack]
            self._enqueue(uploaded, list(self.pool.map(partial(self._admit, clock.now()), self.stacks)))
            self.is_handed_over = plan.detach
            for stack in () if plan.detach else self.stacks:
                self.workers.append(Worker(stack, self.entry, is_copy=bool(plan.suffixes)))
            while not all(worker.done for worker in self.workers):
                time.sleep(POLL)
        self._collect()
        return self.result()

    def _admit(self, due: float, stack: PulumiStack) -> queueing.Admission:
        admission = queueing.Admission(stack, up=bool(self.plan.suffixes), due=due)
        if self.plan.detach:
            queueing.require_watcher(admission.cluster, "--detach")
        perform(admission.steps())
        return admission

    def _enqueue(self, uploaded: launch_plan.LaunchPlan, admissions: list[queueing.Admission]) -> None:
        plan, cluster, due = self.plan, admissions[0].cluster, admissions[0].due
        urls = notify.checked_urls(cluster.vault, uploaded.options.notify)
        budget, owners = launch_plan.budget_for(plan.budget, cluster), tuple(each.cluster.owner for each in admissions)
        share = budget and msgspec.structs.replace(budget, usd=budget.usd / len(plan.trials))
        self.entry = entry_name(due)

        def record(trial: Trial) -> None:
            spec = launch_plan.spec_of(replace(trial.plan, uploaded=uploaded.uploaded), cluster, due, share)
            spec = msgspec.structs.replace(spec, up=False, down=bool(plan.suffixes), sweep=plan.name)
            journal = Journal(self.bucket, spec.run)
            if not journal.append(
                Opened(at=clock.now(), by="", spec=spec, entry=self.entry, owners=owners, queued=True)
            ):
                raise launch_plan.name_taken(journal)

        self.bucket.together(*(partial(record, trial) for trial in plan.trials))
        for admission in admissions:
            entry = queueing.new_entry(
                admission.cluster, self.entry, due, [each.plan.run for each in plan.trials], urls
            )
            if not plan.detach:
                self.attendances.append(admission.queue.attendance(self.entry))
                self.attendances[-1].enter(clock.now())
            admission.add(msgspec.structs.replace(entry, is_sweep=True, budget=plan.budget))

    def _attend(self) -> None:
        for attendance in self.attendances:
            with suppress(Unavailable, OSError):
                attendance.renew(clock.now())

    def _end(self) -> None:
        if self.is_handed_over:
            return
        if not all(worker.done for worker in self.workers):
            then = ", and then every copy is torn down" if self.plan.suffixes else ""
            log.info("\nThe runs get time to save%s.", then)
        ending = self.pool.submit(self._end_runs)
        self._outlast([ending])
        ends = {stack.name: self.pool.submit(_remove, stack) for stack in self.stacks if self.plan.suffixes}
        self._outlast(list(ends.values()))
        self.pool.shutdown()
        for attendance in self.attendances:
            attendance.leave()
        if left := {name: error for name, end in ends.items() if (error := end.exception())}:
            lines = [f"{name} may still be billing: {why}\n  Run: tpus down -s {name}" for name, why in left.items()]
            raise LauncherError("\n".join(lines))
        ending.result()

    @staticmethod
    def _outlast(work: list[Future[None]]) -> None:
        while not all(each.done() for each in work):
            try:
                wait(work)
            except KeyboardInterrupt:
                log.warning("The machines bill until the sweep has ended, so that goes on.")

    def _end_runs(self) -> None:
        """Cancel those that wait. One that runs on a copy ends with it, and one on the stack itself is ended here."""
        for worker in self.workers:
            worker.end()
        reason, runs = f"{user_at_computer()} ended the sweep", tuple(trial.plan.run for trial in self.plan.trials)
        entry = Entry(name=self.entry, at=0, due=0, runs=runs, is_sweep=True)  # also where it was never written
        for stack in self.stacks if self.entry else ():
            RunQueue.of(self.bucket.url, stack.owner).abandon(reason, clock.now(), [entry])
        journal = None if self.plan.suffixes else holding(self.bucket, self.plan.stack.owner)
        if journal and self.entry and journal.history.submission.opened.entry == self.entry:
            with Session(self.plan.stack.project, journal) as session:
                cancel(session, SAVE_MARGIN, how="the end of its sweep")

    def _history(self, trial: Trial) -> History:
        return Journal(self.bucket, trial.plan.run).refresh()

    def _collect(self) -> None:
        options = self.plan.trials[0].plan.options
        for trial in self.plan.trials if options.collect and not self.plan.detach else ():
            if (journal := Journal(self.bucket, trial.plan.run)).refresh().attempts:
                try:
                    with Session(self.plan.stack.project, journal) as session:
                        collect(session, options.collect, options.into and options.into / session.name)
                except LauncherError as error:
                    log.warning("%s", error)
                    self.uncollected[journal.run] = str(error)

    def result(self) -> SweepResult:
        found = self.bucket.together(*(partial(self._history, trial) for trial in self.plan.trials))
        recorded = cost_audit.settled(self.plan.stack.project, self.bucket, [each for each in found if each.events])
        changes = (change for stack in self.stacks for change in ledger.read(self.bucket, stack.name))
        curves = cost_audit.curves(self.bucket, recorded)
        priced = report.report(cost_audit.by_lease(changes), recorded, curves, clock.now())
        costs, rows = {run.run: run for run in priced.runs}, []
        results = {history.spec.run: follow.result(history) for history in recorded}
        skipped = {each.spec.run for each in recorded if each.submission.finished and not _has_had_machines(each)}
        for trial in self.plan.trials:
            name = trial.plan.run
            run = costs.get(name)
            last = next((each for each in reversed(run.attempts) if each.step is not None), None) if run else None
            rows.append(
                TrialResult(
                    run=name,
                    parameters=trial.parameters,
                    state=run.state if run and name not in skipped else "not started",
                    detail=results[name].detail if run else "",
                    step=last.step if last else None,
                    loss=last.loss if last else None,
                    seconds=run.time.total if run else 0.0,
                    usd=run.usd if run else 0.0,
                    uncollected=self.uncollected.get(name, ""),
                )
            )
        ok = all(row.run in results and results[row.run].ok and not row.uncollected for row in rows)
        total = priced.total_usd if self.plan.suffixes else report.added(priced.runs).usd
        return SweepResult(name=self.plan.name, ok=ok, total_usd=total, runs=tuple(rows))


def _has_had_machines(history: History) -> bool:
    return any(isinstance(event, Started | Aborted) for event in history.events)


def _remove(copy: PulumiStack) -> None:
    try:
        take_down(copy)
    except LauncherError:  # a Ctrl-C also reaches Pulumi's quick commands
        take_down(copy)
    forget(copy)
