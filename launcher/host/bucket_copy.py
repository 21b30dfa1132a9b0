"""`copy` between files and gs://. A host and the launcher both use it, each with its own way to the bucket."""

from __future__ import annotations

import stat
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from . import transfer
from .bucket import Bucket
from .errors import HostError
from .opening import open_bucket
from .parallel import in_parallel
from .text import object_name


def split(url: str) -> tuple[str, str]:
    """The bucket's URL, and the key."""
    name, _, key = url.removeprefix("gs://").partition("/")
    return f"gs://{name}", key


def _each(
    move: Callable[[Bucket, str, Path, int], None], jobs: list[tuple[Bucket, str, Path, int]], dry_run: bool
) -> None:
    """Each job ends with its file's size."""
    if not dry_run:
        in_parallel(lambda job: move(*job), {job: job[-1] for job in jobs})


def fetch(urls: list[str], target: str, dry_run: bool, opener: Callable[[str], Bucket] = open_bucket) -> dict[str, Any]:
    """Objects or folders of them, which land as files and folders from a host would."""
    sources, listings = [], []
    for url in urls:
        store, key = split(url.removesuffix("/.").rstrip("/"))
        bucket, name = opener(store), "" if url.endswith("/.") else key.rpartition("/")[2]
        prefix = f"{key}/".lstrip("/")
        sizes = {item.key[len(prefix) :]: item.size for item in bucket.items(prefix)}
        if not sizes and key and (size := bucket.size(key)) is not None:
            sizes = {"": size}
        if not sizes:
            raise HostError(f"there is nothing at {url}")
        if odd := [each for each in sizes if each and {"", ".", ".."} & set(each.split("/"))]:
            raise HostError(f"{url} holds {odd[0]!r}, which is no file's path. Copy the others one at a time.")
        folders = sorted({str(folder) for each in sizes for folder in PurePosixPath(each).parents} - {"."})
        mode = stat.S_IFREG if "" in sizes else stat.S_IFDIR
        sources.append(transfer.Source(url, name, mode, [], folders, len(sizes), sum(sizes.values())))
        listings.append([(bucket, f"{prefix}{each}" if each else key, each, sizes[each]) for each in sizes])
    transfer.check_names(sources)
    root, names = transfer.destination(sources, target)
    jobs = [
        (at, key, Path(root, name, each), size)
        for name, listed in zip(names, listings, strict=True)
        for at, key, each, size in listed
    ]
    _each(lambda bucket, key, path, size: bucket.download(key, path, size), jobs, dry_run)
    return _done(sources, urls, [transfer.shown(Path(root, name)) for name in names])


def store(paths: list[str], url: str, dry_run: bool, opener: Callable[[str], Bucket] = open_bucket) -> dict[str, Any]:
    """Into `url` if it ends in a slash or there are several sources, and else under that very name."""
    sources, (name, key) = list(map(transfer.describe, paths)), split(url)
    transfer.check_names(sources)
    bucket, is_into = opener(name), len(sources) > 1 or not key or key.endswith("/")
    keys = [f"{key.rstrip('/')}/{source.name}".strip("/") if is_into else key for source in sources]
    jobs = []
    for index, source in enumerate(sources):
        for file in Path(source.path).rglob("*") if source.is_folder else [Path(source.path)]:
            below = file.relative_to(source.path).as_posix()
            if file.is_symlink() and not file.is_file():
                raise HostError(f"{transfer.shown(file)} is a link to no file, and a bucket holds no links")
            if object_name(below) != below:
                raise HostError(f"{below!r} is a name that no bucket takes. Rename it.")
            if file.is_file():
                to = f"{keys[index]}/{below}".lstrip("/") if source.is_folder else keys[index]
                jobs.append((bucket, to, file, file.stat().st_size))
    _each(lambda at, key, path, _: at.upload(key, path), jobs, dry_run)
    return _done(sources, list(map(transfer.shown, paths)), list(map(bucket.locate, keys)))


def _done(sources: list[transfer.Source], shown: list[str], targets: list[str]) -> dict[str, Any]:
    amounts = {"files": sum(each.files for each in sources), "bytes": sum(each.bytes for each in sources)}
    return {"sources": shown, "targets": targets, **amounts}


def to_host(choice: str | None, urls: list[str], target: str, dry_run: bool) -> dict[str, Any]:
    return fetch(urls, transfer.absolute(choice, f"{target}/" if target in ("~", ".") else target), dry_run)


def from_host(choice: str | None, patterns: list[str], url: str, dry_run: bool) -> dict[str, Any]:
    found, missing = transfer.matching(choice, patterns)
    if missing:
        raise HostError(f"it has no {', '.join(missing)}. Choose hosts with --host.")
    return store(found, url, dry_run)
