"""How a sweep and a rehearsal came out."""

from launcher.common.records import Value


class TrialResult(Value, frozen=True, kw_only=True):
    run: str
    parameters: dict[str, str]
    state: str  # a verdict, not started, or for a sweep that is left to go on, queued
    detail: str
    step: int | None
    loss: str | None  # the last that the job printed; text, since it may be nan
    seconds: float
    usd: float | None
    uncollected: str = ""  # why files that were asked for were not fetched


class SweepResult(Value, frozen=True, kw_only=True):
    name: str
    ok: bool  # every run succeeded, and lost no file
    total_usd: float | None  # of the copies, from creation to teardown; in place, of the runs
    runs: tuple[TrialResult, ...]


class Finding(Value, frozen=True, kw_only=True):
    answer: bool | None  # None where the rehearsal cannot tell
    detail: str


class Rehearsal(Value, frozen=True, kw_only=True):
    ok: bool  # it resumed, and the outputs match
    resumed: Finding
    outputs_match: Finding
    unbroken_run: str
    preempted_run: str
    compared: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # files and fields that differ between any two runs, or that were to be ignored
    differences: tuple[str, ...] = ()
