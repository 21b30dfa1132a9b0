"""A copy of a run's notification URLs for the cloud watcher, which can read no other secret and no variable of yours.

In the cloud it is a version of the base's own secret, and on `local` a private file. It lasts as long as the run.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path


def _is_cloud(place: str) -> bool:
    return place.startswith("projects/")


def keep(secret: str, urls: Mapping[str, str]) -> str:
    """Returns where they are. `secret` is the secret's path, or a folder."""
    # The base's workflow reports that the cloud watcher cannot start, and can only post to plain web addresses.
    plain = [re.sub(r"^json(s?)://", r"http\1://", url) for url in urls.values()]
    data = json.dumps({"urls": urls, "plain": [url for url in plain if re.match("https?://", url)]}).encode()
    if _is_cloud(secret):
        from launcher.secrets.secret_manager import add_version

        return add_version(secret, data)
    Path(secret).mkdir(mode=0o700, parents=True, exist_ok=True)
    file = Path(secret, os.urandom(8).hex())
    file.touch(mode=0o600)
    file.write_bytes(data)
    return str(file)


def fetch(place: str) -> dict[str, str]:
    """By the names that --notify gave. Empty once they are forgotten."""
    if _is_cloud(place):
        from launcher.secrets.secret_manager import read_version

        data = read_version(place)
    else:
        data = Path(place).read_bytes() if Path(place).exists() else None
    return json.loads(data)["urls"] if data else {}


def forget(place: str) -> None:
    if _is_cloud(place):
        from launcher.secrets.secret_manager import destroy_version

        destroy_version(place)
    else:
        Path(place).unlink(missing_ok=True)
