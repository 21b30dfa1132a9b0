"""Secrets on a host: fetching their values, and keeping them out of logs."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from .errors import HostError

MASK = b"***"
SHORTEST_PART = 8  # bytes; shorter lines of a many-line secret, such as a lone brace, are not secret
GRANT_DELAY = 30  # seconds for a new IAM grant to arrive; a secret that does not exist is denied in the same words


def fetch(vault: str, name: str, version: str = "latest") -> tuple[str, bytes]:
    """The version's number and its value."""
    found = _from_google(vault, name, version) if vault.startswith("projects/") else _from_folder(vault, name, version)
    if found is None:
        which = "value" if version == "latest" else f"version {version}"
        raise HostError(f"secret {name} has no {which}. Set it with: tpus secrets set {name}")
    if b"\0" in found[1]:
        raise HostError(f"secret {name} holds a NUL byte, which no variable can. Store it in base64.")
    return found


def as_variables(secrets: Mapping[str, bytes]) -> dict[str, str]:
    return {name.replace("-", "_"): os.fsdecode(value) for name, value in secrets.items()}


def _from_folder(vault: str, name: str, version: str) -> tuple[str, bytes] | None:
    versions = sorted((path.name for path in Path(vault, name).glob("*") if path.name.isdigit()), key=int)
    if version == "latest" and versions:
        version = versions[-1]
    return (version, Path(vault, name, version).read_bytes()) if version in versions else None


def _from_google(vault: str, name: str, version: str) -> tuple[str, bytes] | None:
    import base64

    from .google import ApiError, call

    server = os.environ.get("LAUNCHER_GOOGLE_API", "https://secretmanager.googleapis.com")
    give_up = time.monotonic() + GRANT_DELAY
    while True:
        try:
            reply = call(f"{server}/v1/{vault}/secrets/{name}/versions/{version}:access", json.load)
            return reply["name"].rsplit("/", 1)[1], base64.b64decode(reply["payload"].get("data", ""))
        except ApiError as error:
            if error.status in (400, 404):  # 400: the version is disabled or destroyed
                return None
            if error.status != 403:
                raise
            if time.monotonic() > give_up:
                raise HostError(
                    f"secret {name} does not exist, or the worker account lacks roles/secretmanager.secretAccessor"
                    " on it. List it under `secrets` in the base stack, and run pulumi up there."
                ) from None
            time.sleep(5)


def _encoded(value: bytes) -> set[bytes]:
    """As in a URL, and in base64, where it may be part of a longer text, such as a header's user:password."""
    import base64
    from urllib.parse import quote, quote_plus

    forms = {each.encode() for each in (quote(value), quote(value, safe=""), quote_plus(value))}
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        forms.add(encode(value))
        for before in range(3):  # the characters at either end also depend on what is around the value
            forms.add(encode(bytes(before) + value)[(before * 4 + 2) // 3 : (before + len(value)) * 4 // 3])
    return forms if len(value) >= SHORTEST_PART else set()


class Masker:
    """Masks values in a stream, also where one is split between reads."""

    def __init__(self, values: Iterable[bytes]) -> None:
        forms = set()
        for value in values:
            text = value.decode(errors="replace").strip()
            forms |= {value.strip(), json.dumps(text)[1:-1].encode(), repr(text)[1:-1].encode()}
            forms |= _encoded(value.strip())
            forms |= {line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST_PART}
        self.forms = sorted(filter(None, forms), key=len, reverse=True)
        self.pattern = re.compile(b"|".join(map(re.escape, self.forms)))
        self.held = b""

    def feed(self, chunk: bytes) -> bytes:
        if not self.forms:
            return chunk
        data = self.held + chunk
        cut = self._undecided(data, 0)
        for match in self.pattern.finditer(data):
            if match.start() < cut < match.end():
                cut = self._undecided(data, match.end())
        self.held = data[cut:]
        return self.pattern.sub(MASK, data[:cut])

    def flush(self) -> bytes:
        data, self.held = self.held, b""
        return self.pattern.sub(MASK, data) if data else b""

    def _undecided(self, data: bytes, start: int) -> int:
        """Where the tail begins that more input could turn into a secret."""
        for index in range(max(start, len(data) - len(self.forms[0]) + 1), len(data)):
            tail = data[index:]
            if any(len(form) > len(tail) and form.startswith(tail) for form in self.forms):
                return index
        return len(data)
