"""Checking the arguments that a program gives, and turning them into the launcher's types."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from launcher.common.errors import UsageError
from launcher.common.units import parse_since
from launcher.options.declared import (
    Command,
    StrPath,
    Time,
)
from launcher.options.values import path, typed
from launcher.runs.ownership import Consent


def consent(force: bool) -> Consent:
    return Consent(typed("force", force, bool))


def optional_path(name: str, value: StrPath | None) -> Path | None:
    return None if value is None else path(name, value)


def past_time(since: Time | None) -> float | None:
    return parse_since(since) if isinstance(since, str) else typed("since", since, float | None)


def words(command: Command | None) -> tuple[str, ...]:
    """A list of one word is quoted, since a single word is read as a shell line."""
    if command is None:
        return ()
    if isinstance(command, str):
        return (command,)
    if isinstance(command, bytes) or not isinstance(command, Iterable):
        raise UsageError("A command is a list of words, or a string that is a shell line.")
    listed = tuple(os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command)
    return (shlex.quote(listed[0]),) if len(listed) == 1 else listed
