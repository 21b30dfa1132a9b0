"""One finding of `preflight` or `verify`."""

from collections.abc import Callable

from launcher.common.errors import LauncherError
from launcher.common.records import Value


class Check(Value, frozen=True, kw_only=True):
    name: str
    ok: bool
    detail: str  # what was found, or the problem
    fix: str = ""


def checked(name: str, probe: Callable[[], str]) -> Check:
    """Our errors end in a sentence that says what to do."""
    try:
        return Check(name=name, ok=True, detail=probe())
    except LauncherError as error:
        problem, stop, fix = str(error).rpartition(". ")
        return Check(name=name, ok=False, detail=f"{problem}." if stop else fix, fix=fix if stop else "")
