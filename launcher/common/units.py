"""Money, time and size, as people read and write them."""

import re
from datetime import datetime, timedelta

from launcher.common.errors import UsageError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def per_hour(rate: float | None) -> str:
    return "an unknown price per hour" if rate is None else f"{dollars(rate)} per hour"


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def instant(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def parse_duration(text: str) -> float:
    """Seconds, from 90, 90s, 15m, 1.5h or 2d."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([smhd]?)", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a duration. Write seconds, or a number with a unit: 90, 15m, 1.5h, 2d.")
    return float(match[1]) * _SECONDS[match[2]]


def minute(at: float) -> str:
    return datetime.fromtimestamp(at).strftime("%Y-%m-%d %H:%M")


def parse_time(text: str, now: datetime | None = None) -> float:
    """An instant to come: the next 22:00 on this computer's clock, or an ISO date and time."""
    now = now or datetime.now()
    try:
        if clock := re.fullmatch(r"(\d{1,2}):(\d\d)(?::(\d\d))?", text.strip()):
            today = now.replace(hour=int(clock[1]), minute=int(clock[2]), second=int(clock[3] or 0), microsecond=0)
            return (today if today > now else today + timedelta(days=1)).timestamp()
        at = datetime.fromisoformat(text.strip()).timestamp()
    except ValueError as error:
        raise UsageError(f"{text!r} is not a time. Write 22:00, or 2027-01-31T22:00.") from error
    if at < now.timestamp() - 60:
        raise UsageError(f"{text} has passed. Give a time to come.")
    return at


def parse_since(text: str, now: datetime | None = None) -> float:
    """An instant that has passed: 12h or 7d ago, or an ISO date with or without a time, on this computer's clock."""
    now = now or datetime.now()
    if re.fullmatch(r"[\d.]+ *[smhd]", text.strip().lower()):
        return now.timestamp() - parse_duration(text)
    try:
        at = datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{text!r} is not a time. Write 12h, 7d, 2027-01-31 or 2027-01-31T22:00.") from error
    if at > now.timestamp():
        raise UsageError(f"{text} is still to come. Give a time that has passed.")
    return at
