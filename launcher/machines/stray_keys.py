"""Keys in a stack's file that were meant for the stack, and that Pulumi would pass over without a word.

This check is for commands that create machines. A teardown or a recovery never makes it, so no such key stops one.
"""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher, get_close_matches
from typing import Any, NoReturn

from launcher.common.naming import NAME
from launcher.machines.config import ALL_KEYS, KEYS
from launcher.machines.settings import refuse

PULUMIS_KEYS = ("config", "encryptedkey", "encryptionsalt", "environment", "secretsprovider")


def refuse_stray_keys(settings: Mapping[str, Any]) -> None:
    """`settings` is the whole file."""
    for written, value in settings.items():
        if written in PULUMIS_KEYS:
            continue
        if isinstance(value, dict) and value:  # a block under another name than config
            _refuse(next(iter(value)), f"it is under `{written}:`, where it has no effect.")
        _refuse(written, "its line is not indented, so it has no effect.")
    for written in settings.get("config") or {}:
        namespace, _, key = written.rpartition(":")
        if _plain(written) in ("gcpproject", "gcpprojectid") and written != "gcp:project":
            refuse(key, f"as `{written}` it has no effect. In the stack's file, write it as gcp:project.")
        if namespace not in ("", NAME) and _is_meant_for_us(namespace, key):
            _refuse(written, f"with the prefix `{namespace}:` it has no effect.")


def _plain(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _is_meant_for_us(namespace: str, key: str) -> bool:
    """Providers have keys like a base's, as in gcp:region, so those count only under a prefix that is nearly ours."""
    is_near = _plain(namespace).startswith("tpu") or SequenceMatcher(a=_plain(namespace), b=_plain(NAME)).ratio() > 0.7
    return is_near or _plain(key) in {_plain(name) for name in ALL_KEYS if name not in KEYS["base"]}


def _refuse(written: str, problem: str) -> NoReturn:
    namespace, _, key = written.rpartition(":")
    ours = {_plain(name): name for name in ALL_KEYS}
    nearest = [ours[name] for name in get_close_matches(_plain(key), ours, n=1)]
    if namespace == "gcp" and not _is_meant_for_us(namespace, key):
        right = written
    elif nearest:
        key, right = nearest[0], f"{NAME}:{nearest[0]}"
    else:
        refuse(re.sub(r"\W", "_", key), f"{problem} It is not one of the stack's keys either, so remove it.")
    refuse(key, f"{problem} In the stack's file, write it as {right}, indented under `config:`.")
