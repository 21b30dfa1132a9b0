"""The manifests of an attempt's snapshots, and the one state that they add up to. The launcher reads them too.

A manifest lists one host's files, by names that start with outputs/ or work/. Each entry has:

    kind     file, folder, link, or removed for a synced file that the job deleted
    by       the attempt and the host that wrote this version
    parts    where the contents are: an object's key in the run's folder, an offset and a size, for each piece
    reread   set where the stored bytes may differ from a file that looks the same
    suspect  set on a new file that the job may have died in writing. It can be collected, but no attempt is given it
    mode, size, mtime, inode, target     how it looked on the host

Hosts are given each other's files after a recovery. So a manifest also lists, under `replaced`, the earlier versions
that its host has changed or deleted, and copies of those on other hosts no longer count.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable

from .bucket import Bucket
from .errors import HostError
from .layout import FORMAT, RunKeys
from .text import pack, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Entry = dict[str, Any]
    Files = dict[str, Entry]
    Manifest = dict[str, Any]

OUTPUTS, WORK = "outputs", "work"


def empty() -> Manifest:
    return {"files": {}, "replaced": {}, "torn": {}}


def _renamed(manifest: Manifest, rename: Any) -> Manifest:
    """Names and links' targets are bytes, and JSON holds only valid Unicode."""

    def convert(text: str) -> str:
        return text if text.isascii() else rename(text)

    renamed = {part: {convert(name): value for name, value in manifest[part].items()} for part in empty()}
    for name, entry in renamed["files"].items():
        if entry["target"]:
            renamed["files"][name] = {**entry, "target": convert(entry["target"])}
    return renamed


def write(bucket: Bucket, key: str, manifest: Manifest) -> None:
    bucket.write(key, json.dumps({"format": FORMAT, **_renamed(manifest, pack)}).encode())


def read(bucket: Bucket, key: str) -> Manifest | None:
    stored = bucket.read_json(key)
    if stored and stored["format"] > FORMAT:
        raise HostError(f"{bucket.locate(key)} was written by a later release. Upgrade tpu-stacks.")
    return stored and _renamed(stored, unpack)


def latest(bucket: Bucket, run: str, attempt: int, hosts: int) -> dict[int, Files]:
    """Each host's files as that attempt left them, or has them now."""
    from concurrent.futures import ThreadPoolExecutor

    keys = RunKeys(run)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda host: read(bucket, keys.manifest(attempt, host)), range(hosts)))
    plain = {} if all(found) else _plain_objects(bucket, keys, attempt)
    replaced = {(name, *by) for manifest in found if manifest for name, by in manifest["replaced"].items()}
    return {
        host: {
            name: entry
            for name, entry in (manifest["files"] if manifest else plain.get(host, {})).items()
            if (name, *entry["by"]) not in replaced and _stays_inside(name, entry)
        }
        for host, manifest in enumerate(found)
    }


def _stays_inside(name: str, entry: Entry) -> bool:
    """A job can write to the bucket, so a name or key from there must not lead anywhere else."""
    paths = [name, *(key for key, _, _ in entry["parts"] or ())]
    return name.startswith((f"{OUTPUTS}/", f"{WORK}/")) and not any({"", ".", ".."} & {*p.split("/")} for p in paths)


def _plain_objects(bucket: Bucket, keys: RunKeys, last: int) -> dict[int, Files]:
    """Release 0.2.0 stored each file as an object, and each attempt added to the ones before it."""
    found: dict[int, Files] = {}
    for attempt in range(1, last + 1):
        for folder in (OUTPUTS, WORK):
            prefix = f"{keys.attempt(attempt)}{folder}/"
            for item in bucket.items(prefix):
                owner, _, name = item.key[len(prefix) :].partition("/")
                if (host := owner.removeprefix("host-")).isdecimal():
                    entry = {"kind": "file", "mode": 0o644, "size": item.size, "mtime": int(item.modified * 1e9)}
                    entry |= {"inode": 0, "target": "", "by": [attempt, int(host)]}
                    parts = [[item.key[len(keys.root) :], 0, item.size]]
                    found.setdefault(int(host), {})[f"{folder}/{name}"] = {**entry, "parts": parts}
    return found


def size_of(entries: Iterable[Entry]) -> int:
    return sum(size for entry in entries for _, _, size in entry["parts"] or ())


def for_host(state: dict[int, Files], host: int, room: float) -> tuple[Files, list[int]]:
    """A host's own files, and those that only other hosts have, since JAX's process 0 can move to any host.

    Also returns the hosts whose files were left out, as they would take more than `room` bytes.
    """
    state = {index: {n: each for n, each in own.items() if "suspect" not in each} for index, own in state.items()}
    files, left_out = dict(state.get(host, {})), []
    for other, theirs in state.items():
        added: Files = {}
        for name in sorted(theirs.keys() - files.keys()):
            parent = os.path.dirname(name)  # noqa: PTH120
            above = files.get(parent) or added.get(parent)
            if above["kind"] == "folder" if above else parent not in theirs:
                added[name] = theirs[name]
        if size_of(added.values()) > room:
            left_out.append(other)
        else:
            files, room = files | added, room - size_of(added.values())
    return files, left_out
