"""Putting a snapshot of the code in the bucket, where hosts fetch it. `host/code.py` describes the archives."""

import hashlib
import io
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from launcher.bucket.base import Bucket
from launcher.history.events import Bundle
from launcher.host.files import draft_of, read_json, write_json
from launcher.host.layout import BUNDLE_MTIME, FORMAT, bundle_key
from launcher.project.tree import Entry, Tree, cache_file, file_token

SENT_UNASKED = 16_000  # bytes; below it, sending is as quick as asking whether the bucket has them
PATCH_SHARE = 0.1  # of the tree's bytes or files; a larger change gets a new base


def upload(bucket: Bucket, tree: Tree) -> Bundle:
    """Send only what differs from the last whole archive that this computer sent."""
    record_file = cache_file("bundles", tree.root, bucket.url)
    known: dict[str, Any] | None = None
    with suppress(ValueError):
        known = read_json(record_file)
    if known:
        patched, has_base = bucket.together(
            partial(_patched, bucket, tree, known, record_file), partial(bucket.reuse, bundle_key(known["base"]))
        )
        if patched and has_base:
            return patched
    base, tokens = _send(bucket, tree.entries, b"", record_file)
    write_json(record_file, {"base": base, "tokens": tokens})
    return Bundle(base=base)


def _patched(bucket: Bucket, tree: Tree, known: dict[str, Any], record_file: Path) -> Bundle | None:
    """The `known` base, with a patch that makes it the tree. None if too much has changed."""
    changed = {path: entry for path, entry in tree.entries.items() if known["tokens"].get(path) != entry.token}
    removed = [path for path in known["tokens"] if path in changed or path not in tree.entries]
    if not (changed or removed):
        return Bundle(base=known["base"])
    small = sum(entry.size for entry in changed.values()) <= max(PATCH_SHARE * tree.size, 1e5)
    if not small or len(changed) > max(PATCH_SHARE * len(tree.entries), 50):
        return None
    header = json.dumps({"format": FORMAT, "remove": sorted(removed, reverse=True)}).encode() + b"\n"
    return Bundle(base=known["base"], patch=_send(bucket, changed, header, record_file)[0])


def write_archive(file: BinaryIO, entries: dict[str, Entry]) -> dict[str, str]:
    """Write a .tar.gz. Returns the tokens of what it holds, since a file may have changed after it was scanned."""
    import gzip
    import tarfile

    tokens = {}
    with (
        gzip.GzipFile("", "wb", 1, file, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        for path, entry in sorted(entries.items()):
            member, (kind, _, rest), data = tarfile.TarInfo(path), entry.token.partition(" "), b""
            member.mtime, member.mode, tokens[path] = BUNDLE_MTIME, 0o755, entry.token
            if kind == "file":
                data = Path(entry.source).read_bytes()
                member.size, member.mode = len(data), int(rest.split()[0], 8)
                tokens[path] = file_token(member.mode, hashlib.sha256(data).hexdigest()[:32])
            elif kind == "link":
                member.type, member.linkname = tarfile.SYMTYPE, rest
            else:
                member.type = tarfile.DIRTYPE
            archive.addfile(member, io.BytesIO(data))
    return tokens


def _send(bucket: Bucket, entries: dict[str, Entry], header: bytes, beside: Path) -> tuple[str, dict[str, str]]:
    """The archive's digest, and the tokens of what it holds."""
    with draft_of(beside) as draft:
        with draft.open("wb") as file:
            file.write(header)
            tokens = write_archive(file, entries)
        with draft.open("rb") as written:
            digest = hashlib.file_digest(written, "sha256").hexdigest()
        if draft.stat().st_size < SENT_UNASKED or not bucket.reuse(bundle_key(digest)):
            bucket.upload(bundle_key(digest), draft)
    return digest, tokens
