"""The failures that end a run with a message and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad config, data or checkpoint folder. The message names the cause and the next step."""


class BadRecord(UserError):
    """One record cannot be trained on. Whoever reads the file adds where it is, and may skip it."""


class RunFailed(Exception):
    """The run itself went wrong: the loss is not finite, memory ran out, or a checkpoint is not what was saved."""


@contextmanager
def explained(purpose: str) -> Iterator[None]:
    """Turns a refusal by the disk or the bucket into a message."""
    try:
        yield
    except Exception as error:
        # gcsfs and Google's clients have classes of their own, which local runs should not have to import.
        if isinstance(error, OSError) or type(error).__module__.startswith(("gcsfs.", "google.")):
            reason = f"{type(error).__name__}: {error}"
            raise UserError(f"Cannot {purpose} ({reason}). Check the path, its permissions and free space.") from None
        raise


@contextmanager
def installed() -> Iterator[None]:
    """Turns a missing package into a message, since tpu-stacks alone installs none of the trainer's."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("training."):  # a mistake in a changed copy of the trainer
            raise
        raise UserError(
            f"The trainer's packages are not all installed ({error}). Add the extra `training`, or on a GPU `cuda`: "
            "pip install 'tpu-stacks[training]'"
        ) from None


@contextmanager
def within_memory() -> Iterator[None]:
    """Turns a device's refusal to allocate into advice. JAX has no class for it, so the text tells."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "out of memory" not in str(error).lower():
            raise
        raise RunFailed(
            f"{error}\nThe run does not fit the device's memory. Lower compute.microbatch, or set compute.remat=full. "
            "`python -m training.fit ACCELERATOR CONFIG` suggests settings that fit."
        ) from None
