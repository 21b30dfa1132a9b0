"""This very launcher, as an archive for the cloud watcher. So a run is watched by the release that started it."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

from launcher.bucket import open_requests_bucket
from launcher.cluster import Cluster

PACKAGE = Path(__file__).parents[1]


@cache
def _files() -> dict[str, bytes]:
    sources = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "templates")]
    paths = sorted([*sources, Path(__file__).with_name("requirements.lock")])
    return {str(path.relative_to(PACKAGE.parent)): path.read_bytes() for path in paths}


def upload(cluster: Cluster) -> str:
    """Returns the digest that names it. A cloud stack may get its watcher at any time, and `local` needs none."""
    return _upload(cluster.store) if cluster.project and cluster.has_base else ""


@cache
def _upload(bucket_url: str) -> str:
    digest = hashlib.sha256(b"\0".join(part for name, data in _files().items() for part in (name.encode(), data)))
    bucket, key = open_requests_bucket(bucket_url), f"code/{digest.hexdigest()}.zip"
    if not bucket.exists(key):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in _files().items():
                archive.writestr(name, data)
        bucket.create(key, buffer.getvalue())
    return digest.hexdigest()
