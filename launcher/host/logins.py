"""Giving uv the job's secrets, for private indexes and repositories. None reaches a command line, lock or message."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from .errors import HostError
from .secrets import SHORTEST_PART, Masker, as_variables

LOGIN = r"(https?)://([^/\s@:]*):?([^/\s@]*)@([^/\s]+)"
PIP_NAMES = {"PIP_INDEX_URL": "UV_INDEX_URL", "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL"}


def expanded(text: str, variables: Mapping[str, str]) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda found: variables.get(found[1], found[0]), text)


def without_logins(text: str) -> str:
    """uv would pass a password in a URL to git on its command line."""
    return re.sub(r"(?<=://)[^/\s@]*\$\{\w+\}[^/\s@]*@", "", text)


def without_values(pylock: str, secrets: Mapping[str, bytes]) -> str:
    """Some indexes take a token as a part of the path. `expanded` puts it back."""
    pylock = re.sub(r'(?<=")(https?://)[^/"\s@]*@', r"\1", pylock)
    for name, value in as_variables(secrets).items():
        if len(value) >= SHORTEST_PART:
            pylock = pylock.replace(value, f"${{{name}}}")
    return pylock


@contextmanager
def logged_in(wanted: Mapping[str, Any], secrets: Mapping[str, bytes]) -> Iterator[dict[str, str]]:
    """The variables for uv. `wanted` is a request for packages or its lock."""
    env = {**wanted.get("env", {}), **as_variables(secrets)}
    env.update({ours: env[theirs] for theirs, ours in PIP_NAMES.items() if theirs in env and ours not in env})
    urls = " ".join([*wanted.get("logins", ()), *(value for name, value in env.items() if name.startswith("UV_"))])
    logins = [[expanded(unquote(part), env) for part in found] for found in re.findall(LOGIN, urls)]
    with tempfile.TemporaryDirectory() as private:
        if logins:
            netrc, store = Path(private, "netrc"), Path(private, "git-credentials")
            with netrc.open("w") as for_uv, store.open("w") as for_git:
                for scheme, user, password, server in logins:
                    machine = re.sub(r":\d+$", "", server)
                    print(f"machine {machine} login {json.dumps(user)} password {json.dumps(password)}", file=for_uv)
                    print(f"{scheme}://{quote(user, safe='')}:{quote(password, safe='')}@{server}", file=for_git)
            helper = {"GIT_CONFIG_KEY_0": "credential.helper", "GIT_CONFIG_VALUE_0": f"store --file='{store}'"}
            env.update(helper, GIT_CONFIG_COUNT="1", NETRC=str(netrc))
        try:
            yield env
        except HostError as error:
            masker = Masker(secrets.values())
            raise HostError(os.fsdecode(masker.feed(os.fsencode(str(error))) + masker.flush())) from None
