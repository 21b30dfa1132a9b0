"""Showing hosts' output, whatever bytes it holds."""

import codecs
import re
import sys
from collections import defaultdict
from collections.abc import Hashable
from typing import TextIO

from launcher.cli.output import is_fancy

LONGEST_LINE = 1 << 16  # characters held back while waiting for a line to end
_COLOURS = (36, 33, 35, 32, 34, 31)
_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|.)?|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]"
)
_HARMLESS = re.compile(r"\x1b\[[0-9;]*[mK]")  # colour, and erasing the line
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.M)
_UNFINISHED_ESCAPE = re.compile(r"\x1b(\[[0-?]{0,20})?$")


class Printer:
    """With `prefixed`, whole lines go out under their host's name. Else a terminal gets progress bars as they move."""

    def __init__(self, prefixed: bool, stream: TextIO | None = None) -> None:
        self.prefixed, self.stream = prefixed, stream or sys.stdout
        self.fancy = is_fancy(self.stream)
        self.decoders: dict[Hashable, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
        )
        self.partial: dict[Hashable, str] = {}
        self.mid_line = False

    def write(self, host: int, data: bytes) -> None:
        """Empty `data` ends the host's output."""
        text = self.partial.pop(host, "") + self.decoders[host].decode(data, final=not data)
        if self.fancy and not self.prefixed:
            if data and (open_escape := _UNFINISHED_ESCAPE.search(text)):
                text, self.partial[host] = text[: open_escape.start()], open_escape[0]
            self.mid_line = not text.endswith("\n") if text else self.mid_line
            self._send(self._clean(f"{text}\n" if self.mid_line and not data else text))
            self.mid_line &= bool(data)
            return
        if "\r" in text:
            text = _OVERWRITTEN.sub("", text)
        whole, newline, rest = text.rpartition("\n")
        if data and len(rest) < LONGEST_LINE:
            self.partial[host], rest = rest, ""
        text = self._clean(whole + newline + (f"{rest}\n" if rest else "")).replace("\r", "")
        if self.prefixed and text:
            label = f"[host {host}] "
            label = f"\x1b[0;{_COLOURS[host % len(_COLOURS)]}m{label}\x1b[0m" if self.fancy else label
            text = label + text[:-1].replace("\n", "\n" + label) + "\n"
        self._send(text)

    def _clean(self, text: str) -> str:
        return _ESCAPE.sub(lambda found: found[0] if self.fancy and _HARMLESS.fullmatch(found[0]) else "", text)

    def _send(self, text: str) -> None:
        if text:
            self.stream.write(text)
            self.stream.flush()
