"""Cloud Storage through Google's client.

A small object carries a copy of itself in its metadata. Listings return that, so a thousand records take one request.
"""

import base64
import functools
import hashlib
import operator
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError
from google.cloud.storage import Blob, Client
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY

from launcher.bucket import gcs_files
from launcher.bucket.base import Bucket
from launcher.common.errors import Unavailable
from launcher.common.home import cache
from launcher.common.records import decode
from launcher.google.api import storage_credentials
from launcher.google.dates import set_clock_by
from launcher.host.bucket import Item
from launcher.host.files import draft_of, write_atomically

RETRY = DEFAULT_RETRY.with_timeout(20)
CALL = {"retry": RETRY, "timeout": 20}
CONNECTIONS = 32  # the size of the client's pool
COPY = "tpus-copy"  # the key in an object's metadata
USED = "tpus-used"  # another key there
LONGEST_COPY = 4 << 10  # Google's limit for one value there


@functools.cache
def _client(server: str | None) -> Client:
    """One for all buckets on `server`, so that they share its connections: a new one takes two round trips."""
    # For its traces alone, the client would look a bucket up again after every object that is absent.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    client = Client(project=None, credentials=storage_credentials())
    set_clock_by(client._http, client.api_endpoint)
    for adapter in client._http.adapters.values():
        adapter.init_poolmanager(connections=10, maxsize=CONNECTIONS)
    return client


class GcsBucket(Bucket):
    def __init__(self, url: str) -> None:
        self.url = url
        self._copies: dict[str, tuple[Item, str]] = {}  # by key, from the latest listing
        with self._answering():
            self.bucket = _client(os.environ.get("STORAGE_EMULATOR_HOST")).bucket(url.removeprefix("gs://"))

    @contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            yield
        except GoogleAuthError as error:
            raise Unavailable(
                f"Google refused your login for {self.url} ({error}). Run: gcloud auth application-default login"
            ) from error
        except exceptions.Forbidden as error:
            raise Unavailable(f"No access to {self.url}: {error.message} You need roles/storage.objectUser.") from error
        except (FileNotFoundError, PermissionError, IsADirectoryError):
            raise
        except (exceptions.GoogleAPIError, DataCorruption, OSError) as error:
            raise Unavailable(f"{self.url} gave no answer ({error}). Check your network and try again.") from error

    def read(self, key: str) -> bytes | None:
        with self._answering(), suppress(exceptions.NotFound):
            return self.bucket.blob(key).download_as_bytes(single_shot_download=True, **CALL)
        return None

    def exists(self, key: str) -> bool:
        with self._answering():
            return self.bucket.blob(key).exists(**CALL)

    def has_any(self, key: str) -> bool:
        with self._answering(), suppress(exceptions.NotFound):
            listed = self.bucket.list_blobs(prefix=f"{key}/".lstrip("/"), max_results=1, **CALL)
            return bool(list(listed) or (key and self.exists(key)))
        return False

    def item(self, key: str) -> Item | None:
        with self._answering():
            blob = self.bucket.get_blob(key, **CALL)
        return Item(key, blob.size, blob.updated.timestamp()) if blob else None

    def reuse(self, key: str) -> bool:
        blob = self.bucket.blob(key)
        blob.metadata = {USED: os.urandom(4).hex()}  # any change to its metadata renews an object's time
        with self._answering(), suppress(exceptions.NotFound):
            blob.patch(**CALL)
            return True
        return False

    def remove_empty_folders(self, prefix: str) -> None:
        with self._answering():
            names = [blob.name for blob in self.bucket.list_blobs(prefix=prefix, **CALL)]
        if all(name.endswith("/") for name in names):
            self.together(*(partial(self.delete, name) for name in names))

    def _carrying(self, key: str, data: bytes) -> Blob:
        blob, copy = self.bucket.blob(key), base64.b64encode(zlib.compress(data)).decode()
        if len(copy) <= LONGEST_COPY:
            blob.metadata = {COPY: copy}
        return blob

    def write(self, key: str, data: bytes) -> None:
        with self._answering():
            self._carrying(key, data).upload_from_string(data, **CALL)

    def create(self, key: str, data: bytes) -> bool:
        with self._answering(), suppress(exceptions.PreconditionFailed):
            self._carrying(key, data).upload_from_string(data, if_generation_match=0, **CALL)
            return True
        return self.read(key) == data  # a retry meets its own first try when only the reply was lost

    def delete(self, key: str) -> None:
        with self._answering(), suppress(exceptions.NotFound):
            self.bucket.blob(key).delete(**CALL)

    def items(self, prefix: str) -> list[Item]:
        with self._answering():
            fields, found = "items(name,size,updated,metadata),nextPageToken", []
            for blob in self.bucket.list_blobs(prefix=prefix, fields=fields, **CALL):
                if not blob.name.endswith("/"):
                    found.append(item := Item(blob.name, blob.size, blob.updated.timestamp()))
                    if copy := (blob.metadata or {}).get(COPY):
                        self._copies[item.key] = item, copy
            return sorted(found)

    def folders(self, prefix: str) -> list[str]:
        with self._answering():
            pages = self.bucket.list_blobs(prefix=prefix, delimiter="/", **CALL).pages
            return sorted({name[len(prefix) : -1] for page in pages for name in page.prefixes})

    def upload(self, key: str, source: Path) -> None:
        with self._answering():
            gcs_files.upload(self.bucket.blob(key), source)

    def download(self, key: str, target: Path, size: int | None = None) -> None:
        with self._answering(), draft_of(target) as draft:
            try:
                gcs_files.download(self.bucket.blob(key), draft, size)
            except exceptions.NotFound as error:
                raise FileNotFoundError(f"{self.locate(key)} does not exist") from error
            draft.replace(target)

    def read_range(self, key: str, start: int, size: int) -> bytes:
        with self._answering(), suppress(exceptions.NotFound, exceptions.RequestRangeNotSatisfiable):
            return self.bucket.blob(key).download_as_bytes(start=start, end=start + size - 1, checksum=None, **CALL)
        return b""

    def copy(self, key: str, to: str) -> None:
        """Google may need several requests for a large object."""
        source, target, token = self.bucket.blob(key), self.bucket.blob(to), None
        with self._answering():
            try:
                while token := target.rewrite(source, token, **gcs_files.TRANSFER)[0]:
                    pass
            except exceptions.NotFound as error:
                raise FileNotFoundError(f"{self.locate(key)} does not exist") from error

    def together(self, *calls: Callable[[], Any]) -> list[Any]:
        """The first call is made in the caller's thread, where Ctrl-C can end it."""
        with ThreadPoolExecutor(CONNECTIONS - 1) as pool:
            others = pool.map(operator.call, calls[1:])
            return [*map(operator.call, calls[:1]), *others]

    def load_all[T](self, items: Sequence[Item], kind: type[T]) -> list[T]:
        found = {item: self._copy_of(item) for item in items}
        lacking = [item for item in items if found[item] is None]
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            found.update(zip(lacking, pool.map(self._read_listed, lacking), strict=True))
        return [decode(data, kind, self.locate(item.key)) for item in items if (data := found[item]) is not None]

    def _copy_of(self, item: Item) -> bytes | None:
        listed, copy = self._copies.get(item.key, (None, ""))
        with suppress(ValueError, zlib.error):  # someone has changed the object or its metadata by hand
            if listed == item and len(data := zlib.decompress(base64.b64decode(copy))) == item.size:
                return data
        return None

    def _read_listed(self, item: Item) -> bytes | None:
        """Read through a cache on disk, which is valid for as long as the listing shows the same version."""
        path = cache("objects", hashlib.sha256(self.locate(item.key).encode()).hexdigest())
        stamp = f"{item.size} {item.modified}\n".encode()
        with suppress(FileNotFoundError):
            if (kept := path.read_bytes()).startswith(stamp):
                return kept.removeprefix(stamp)
        data = self.read(item.key)
        if data is not None:
            with suppress(OSError):  # a full disk here must not hide what the bucket said
                write_atomically(path, stamp + data)
        return data
