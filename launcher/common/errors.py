"""Errors meant for the user. Each message says what happened and what to do next."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from launcher.common.progress import log


class LauncherError(Exception):
    exit_code = 1
    reason = ""  # the words of the cloud or of Pulumi, where the error is their answer


class UsageError(LauncherError):
    """Wrong usage or config: repeating the call cannot help."""

    exit_code = 2


class StackNotUp(LauncherError):
    """The stack has no machines."""


class Unavailable(LauncherError):
    """No answer could be had (network, login). It says nothing about the machines."""


class InUse(Unavailable):
    """Another run or another update has the stack, so its machines must be left alone."""


class Forbidden(LauncherError):
    """The account may not do it, or the API is off. Nothing changes until someone changes the project."""


class BrokenMachine(LauncherError):
    """A machine did not boot as it should, which another one may."""

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused  # the hosts said so themselves


class NoCapacity(LauncherError):
    """No zone had the machines free. Trying later may work."""


class Released(LauncherError):
    """The user or a limit gave the machines up, so they must not be brought back."""


def is_permanent(error: LauncherError) -> bool:
    """Whether trying again is known not to help. Any other error may pass."""
    return isinstance(error, UsageError | Forbidden)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


@contextmanager
def bookkeeping(doing: str, unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Work whose failure must not stand in the way of a teardown. The errors in `unless` are raised."""
    try:
        yield
    except unless:
        raise
    except Exception as error:
        log.warning("Could not %s: %s", doing, error if isinstance(error, LauncherError) else repr(error))
