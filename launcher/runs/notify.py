"""Notifications. The URL is a secret: it is looked up by name when needed, and never logged."""

import logging
import os
import re
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from launcher.common.errors import UsageError
from launcher.common.progress import log
from launcher.secrets import read_secret

if TYPE_CHECKING:
    from apprise import Apprise

TIMEOUT = 10.0
_sending: list[threading.Thread] = []


def look_up(secret_store: str, name: str) -> str | None:
    """The URL in this computer's variable of that name, or else in the secret."""
    if os.environ.get(name):
        return os.environ[name].strip()
    value = read_secret(secret_store, name)
    return value.decode(errors="replace").strip() if value else None


def _notifier(name: str, url: str) -> "Apprise":
    import apprise

    logging.getLogger("apprise").disabled = True  # its messages quote URLs
    notifier = apprise.Apprise()
    if not notifier.add(url) and not (re.match("https?://", url) and notifier.add("json" + url.removeprefix("http"))):
        raise UsageError(f"--notify {name} does not hold a URL that Apprise knows. Store a Slack or webhook URL in it.")
    return notifier


def checked_urls(secret_store: str, names: tuple[str, ...]) -> dict[str, str]:
    urls = {}
    for name in names:
        if (url := look_up(secret_store, name)) is None:
            advice = f"Store the URL with: tpus secrets set {name}"
            raise UsageError(f"--notify {name}: no such variable or secret. {advice}")
        _notifier(name, url)
        urls[name] = url
    return urls


def send(names: Collection[str], url_of: Callable[[str], str | None], title: str, body: str) -> None:
    """In the background and in order. A failure is a warning, whatever it is."""
    before = _sending[-1] if _sending else None

    def deliver() -> None:
        if before:
            before.join(TIMEOUT)
        for name in names:
            try:
                notifier = _notifier(name, url_of(name) or "")
                sent = bool(notifier.notify(title=f"tpu-stacks: {title}", body=body, body_format="text"))
            except Exception:
                sent = False
            if not sent:
                log.warning("The notification through %s could not be sent. The run is not affected.", name)

    if names:
        _sending.append(threading.Thread(target=deliver, daemon=True))
        _sending[-1].start()


def flush() -> None:
    """Give the last notification a moment before the process ends."""
    if _sending:
        _sending[-1].join(2 * TIMEOUT)
        _sending.clear()
