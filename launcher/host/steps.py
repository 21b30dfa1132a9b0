"""Reading a job's progress from lines such as `step 12 | loss 2.3`, and from progress bars."""

from __future__ import annotations

import re

MOST_POINTS = 1000  # of a stored loss curve; it is thinned to half when it gets longer
LONGEST_LINE = 2000
SCANNED = 16384  # bytes at the end of each read, so that a flood of output costs little
PARSED = 10  # progress lines at the end of a read that is longer than SCANNED

# These are compiled on first use, so that they do not delay the start of the job.
_COUNT = r"(?:\d{1,3}(?:,\d{3}){1,4}(?![\d.])|\d{1,15}(?!\d))"
_NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)"
_IS = r"""["']? ?[:=]? ?["']?"""
_HELD_OUT = r"(?:val|valid|validat[a-z]+|eval|evaluat[a-z]+|test|testing|dev|sanity)"
_STEP = (
    r"(?<![a-z_/-])(?:[a-z]+/)?(?:(?:global|train|training|current)?[_-]?(?:step|iter|iteration)(?:_num)?|steps)"
    rf"{_IS}\[? ?({_COUNT})(?!\.\d*[1-9])(?: ?(?:/|of) ?({_COUNT}))?"
)
_BAR = rf"(?:epoch[ :\[]*(\d{{1,6}})[^|]{{0,80}})?\|[^|]*\| ?({_COUNT})/({_COUNT}) \[\d"
_KERAS_BAR = rf"^\W*({_COUNT})/({_COUNT}|unknown) (?:[━─]|\[[=>.]+\]|- )"
_KERAS_EPOCH = rb"^\W*Epoch (\d{1,6})/(\d{1,6})\s*$"
_LOSS = (
    rf"(?<![a-z0-9_/])(?P<name>(?:{_HELD_OUT} )?(?:[a-z0-9_/]{{0,40}}[_/])?loss(?:_step|/train)?)"
    rf"{_IS}(?:(?:tensor|array|np\.float\d\d)\()?(?P<value>{_NUMBER})"
)
_OF_HELD_OUT = rf"(?:^|[_/]){_HELD_OUT}[ _/]"
_EVALUATING = rf"^\W*{_HELD_OUT}[ :\]|]|\b{_HELD_OUT} (?:at |@ )?(?:step|iter)"
_MAIN_LOSS = r"(?:(?:train|training|total|lm)[_/])?loss"
_RATE = r"(?:tok|tokens|it|steps|samples|examples|img)/s(?:ec)?(?:/[a-z]+)?|s/it"
_SPEEDS = (
    rf"\b(?P<unit>{_RATE}|(?:tokens|samples|steps)_per_sec(?:ond)?)\"?[:=] ?(?P<value>{_COUNT}(?:\.\d+)?)",
    rf"(?<![\d.,])(?P<value>{_COUNT}(?:\.\d+)?k?) ?(?P<unit>{_RATE})",
)
_ESCAPE = r"\x1b\[[0-9;]*[a-z]"


def _plain(line: bytes) -> str:
    """In lower case, with no colours, and with single spaces, so that no pattern can take long."""
    return " ".join(re.sub(_ESCAPE, "", line[:LONGEST_LINE].decode(errors="replace").lower()).split())


def _count(text: str) -> int:
    return int(text.replace(",", ""))


def _loss(line: str) -> str | None:
    """The training loss, as text, since JSON has no NaN. A line may give its parts too, such as z_loss."""
    found = [match for match in re.finditer(_LOSS, line) if not re.search(_OF_HELD_OUT, match["name"])]
    found.sort(key=lambda match: not re.match(_MAIN_LOSS, match["name"]))
    return repr(float(found[0]["value"])) if found else None


def _speed(line: str) -> str | None:
    match = re.search(_SPEEDS[0], line) or re.search(_SPEEDS[1], line)
    return match and f"{match['value']} {re.sub('(_per_|/)sec(ond)?', '/s', match['unit'])}"


def _position(line: str) -> tuple[int, int | None] | None:
    """Step and total. A bar for each epoch counts on from the epochs before it, and so has no total."""
    if step := re.search(_STEP, line):
        return _count(step[1]), _count(step[2]) if step[2] else None
    if bar := re.search(_BAR, line):
        done, total = _count(bar[2]), _count(bar[3])
        if bar[1] and not done:
            return None  # Lightning empties the bar before it changes the epoch's number, and keeps the old loss
        return (int(bar[1]) * total + done, None) if bar[1] else (done, total)
    return None


def _keras_position(line: str, heading: bytes) -> tuple[int, int | None] | None:
    """Its bar counts within the epoch that the `heading` above it names."""
    bar, epoch = re.search(_KERAS_BAR, line), re.search(_KERAS_EPOCH, heading)
    if not bar or bar[2] == "unknown":
        return (_count(bar[1]), None) if bar else None
    done, each, (number, epochs) = _count(bar[1]), _count(bar[2]), map(int, epoch.groups()) if epoch else (1, 1)
    return (number - 1) * each + done, epochs * each


def parse(line: bytes, bar: bytes = b"") -> tuple[int, int | None, str, str | None] | None:
    """Step, total steps, loss and speed. Hugging Face's Trainer prints the loss alone, below its progress `bar`."""
    text = _plain(line)
    loss = None if re.search(_EVALUATING, text) or "train_runtime" in text else _loss(text)
    if loss is None:
        return None
    if position := _keras_position(text, bar):
        speed = re.search(r"\d+[mu]?s/step", text)
        return *position, loss, speed and speed[0]
    for source in (text, _plain(bar)) if "{'loss':" in text else (text,):
        if position := _position(source):
            return *position, loss, _speed(source)
    return None


class Steps:
    """The progress seen in one host's output."""

    def __init__(self) -> None:
        self.partial = self.bar = b""
        self.latest: dict[str, object] | None = None
        self.points: list[tuple[float, int, str]] = []  # time, step, loss; always ends with the latest
        self.stride, self.count, self.longest_gap = 1, 0, 0.0
        self.awaits_bar = False

    def feed(self, chunk: bytes, now: float) -> None:
        data = self.partial + chunk
        *lines, partial = data[-SCANNED:].replace(b"\r", b"\n").split(b"\n")
        self.partial = partial[:LONGEST_LINE]
        if len(data) > SCANNED:
            head = b"" if self.points else data[: min(SCANNED, len(data) - SCANNED)]  # may hold the job's first step
            lines = re.split(rb"[\r\n]", head)[:-1] + lines[1:]  # without the lines that were cut
            if self.points:
                lines = [line for line in lines if b"loss" in line.lower() or b"%|" in line or b"Epoch" in line][
                    -PARSED:
                ]
        for line in lines:
            if b"loss" in line.lower() and (found := parse(line, self.bar)):
                self._add(now, *found)
                self.awaits_bar = b"{'loss':" in line and _position(_plain(line)) is None
            elif b"%|" in line or (b"Epoch" in line and re.search(_KERAS_EPOCH, line)):
                if self.awaits_bar:
                    self._correct_step(line)
                self.bar, self.awaits_bar = line, False

    def _correct_step(self, bar: bytes) -> None:
        """tqdm skips steps, so the bar above a loss may be behind. The one that it draws again below is exact."""
        position, (at, step, loss) = _position(_plain(bar)), self.points[-1]
        if self.latest and position and position[1] == self.latest["total"] and position[0] > step:
            self.points[-1] = (at, position[0], loss)
            self.latest = {**self.latest, "step": position[0], "first_step": self.points[0][1]}

    def _add(self, now: float, step: int, total: int | None, loss: str, speed: str | None) -> None:
        if self.points:
            self.longest_gap = max(self.longest_gap, now - self.points[-1][0])
            if (self.count - 1) % self.stride:
                self.points.pop()
        self.points.append((now, step, loss))
        self.count += 1
        if len(self.points) > MOST_POINTS:
            self.points, self.stride = self.points[::2], self.stride * 2
        first_at, first_step, _ = self.points[0]
        self.latest = {
            "step": step,
            "total": total,
            "loss": loss,
            "speed": speed,
            "at": now,
            "first_step": first_step,
            "first_at": first_at,
            "longest_gap": self.longest_gap,
        }
