"""The Python API: typed handles over the functions that the command line calls."""

from launcher.api.run import Run, RunFailed
from launcher.api.stack import Stack
from launcher.common.errors import LauncherError, StackNotUp, Unavailable, UsageError

__all__ = ["LauncherError", "Run", "RunFailed", "Stack", "StackNotUp", "Unavailable", "UsageError"]
