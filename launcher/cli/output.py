"""Results go to stdout and progress to stderr. Both are plain when piped or under NO_COLOR."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn, TextIO

if TYPE_CHECKING:
    from rich.status import Status

INTERRUPTED = 130  # the exit status after Ctrl-C
SPINNER_DELAY = 1.0  # seconds; quicker work is not worth the import of rich
SHORTEST_REPORTED = 0.1  # seconds; a phase that ends sooner gets no line
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_fancy(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    """The text with nothing in it that a terminal would obey."""
    return _CONTROL.sub("", text).encode(errors="replace").decode()


def note(message: str) -> None:
    with suppress(OSError):  # a closed terminal must not break off a teardown
        print(printable(message), file=sys.stderr, flush=True)


def fail(message: str, code: int) -> NoReturn:
    note(f"Error: {message}")
    sys.exit(code)


def print_json(value: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(value, enc_hook=str)).decode())


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned columns that are never cut or wrapped, so that they can be piped."""
    lines = [list(header), *([printable("-" if c is None else str(c)).replace("\n", " ") for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in lines]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for number, text in enumerate(table_lines(header, rows)):
        print(f"\x1b[1m{text}\x1b[0m" if number == 0 and is_fancy(sys.stdout) else text)


def print_plan(steps: Iterable[str]) -> None:
    """The output of --dry-run."""
    print("Dry run. Nothing was changed. A real run would:")
    for step in steps:
        print(printable(f"  - {step}"))


class _Progress(logging.Handler):
    """Shows a phase once it has lasted a moment: as a spinner on a terminal, else as its only line."""

    def __init__(self) -> None:
        super().__init__()
        self.phases: list[str] = []
        self.spinner: Status | None = None
        self.printed: set[str] = set()  # the phases under way that have had their line
        self.is_brief = False

    def emit(self, record: logging.LogRecord) -> None:
        if doing := getattr(record, "phase", None):
            self.phases.append(doing)
            self._show_soon(doing)
        elif doing := getattr(record, "phase_end", None):
            self.phases.remove(doing)
            if self.spinner:
                with suppress(OSError):  # the terminal may have been closed
                    self.spinner.stop()
                self.spinner = None
            if self.is_brief:
                if self.phases:
                    self._show_soon(self.phases[-1])
            elif doing in self.printed:
                self.printed.remove(doing)
            elif (getattr(record, "seconds", None) or 0) >= SHORTEST_REPORTED:
                note(record.getMessage())
        elif record.levelno >= logging.WARNING or not self.is_brief:
            note(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    def _show_soon(self, doing: str) -> None:
        import threading

        timer = threading.Timer(SPINNER_DELAY, self._show, [doing])
        timer.daemon = True
        timer.start()

    def _show(self, doing: str) -> None:
        assert self.lock
        with self.lock:
            if self.phases[-1:] != [doing] or self.spinner:
                return
            if not is_fancy(sys.stderr):
                if not (self.is_brief or doing in self.printed):
                    self.printed.add(doing)
                    note(f"{doing}...")
                return
            from rich.console import Console
            from rich.text import Text

            self.spinner = Console(stderr=True).status(Text(printable(doing)))
            self.spinner.start()


def show_only_warnings() -> None:
    """From here on, progress leaves no lines behind. A terminal still gets its spinner."""
    for handler in logging.getLogger("launcher").handlers:
        if isinstance(handler, _Progress):
            handler.is_brief = True


def show_progress() -> None:
    logger = logging.getLogger("launcher")
    logger.setLevel(logging.INFO)
    logger.handlers = [_Progress()]
    logger.propagate = False
