"""Google's REST APIs, with the host's own identity."""

from __future__ import annotations

import http.client
import json
import os
import shutil
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from .bucket import Bucket, Item
from .files import draft_of

T = TypeVar("T")
TRANSIENT = (401, 408, 429, 500, 502, 503, 504)
PAUSES = (0.5, 1, 2, 4, 8)  # seconds between tries

_token = ("", 0.0)


class ApiError(OSError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


@cache
def _opener(scheme: str, by_proxy: bool) -> urllib.request.OpenerDirector:
    """The default one reads all the system's certificates, for 30 ms: even for http, and in 3.10 at every request."""
    web, opener = urllib.request, urllib.request.OpenerDirector()
    sender = web.HTTPSHandler(context=ssl.create_default_context()) if scheme == "https" else web.HTTPHandler()
    proxies = web.ProxyHandler(None if by_proxy else {})
    for handler in (proxies, sender, web.HTTPErrorProcessor(), web.HTTPDefaultErrorHandler()):
        opener.add_handler(handler)
    return opener


def metadata(path: str) -> str:
    server = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    request = urllib.request.Request(f"http://{server}/computeMetadata/v1/{path}", None, {"Metadata-Flavor": "Google"})
    with _opener("http", by_proxy=False).open(request, timeout=5) as reply:
        return reply.read().decode()


def attribute(name: str) -> str | None:
    """One of the machine's own metadata entries. None only where the server confirms that there is none."""
    try:
        return metadata(f"instance/attributes/{name}")
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
        return None


def _access_token(renew: bool) -> str:
    global _token
    if renew or time.time() > _token[1]:
        reply = json.loads(metadata("instance/service-accounts/default/token"))
        _token = (reply["access_token"], time.time() + reply["expires_in"] - 60)
    return _token[0]


def call(url: str, consume: Callable[[Any], T], method: str = "GET", body: bytes | Path | None = None) -> T:
    """One request, tried again on transient errors. `consume` reads the reply."""
    opener = _opener(url.partition(":")[0], by_proxy=True)
    for tries, pause in enumerate((*PAUSES, None)):
        try:
            headers = {"Authorization": f"Bearer {_access_token(renew=tries > 0)}"}
            if body is not None:
                headers["Content-Type"] = "application/octet-stream"
            data: Any = body
            if isinstance(body, Path):
                size = body.stat().st_size
                data, headers["Content-Length"] = _first_bytes(body, size), str(size)
            request = urllib.request.Request(url, data, headers, method=method)
            with opener.open(request, timeout=30) as reply:
                return consume(reply)
        except urllib.error.HTTPError as error:
            if pause is None or error.code not in TRANSIENT:
                raise ApiError(error.code, " ".join(error.read().decode(errors="replace").split())[:300]) from None
        except (OSError, http.client.HTTPException) as error:
            if isinstance(body, Path):
                body.stat()  # a file that has gone is not worth another try
            if pause is None:
                raise OSError(f"no answer from {url.split('/')[2]}: {error}") from None
        time.sleep(pause)
    raise AssertionError("the last try returns or raises")


def _first_bytes(path: Path, size: int) -> Iterator[bytes]:
    """Exactly `size` bytes, though the job may still be appending to the file."""
    with path.open("rb") as file:
        while size:
            chunk = file.read(min(size, 1 << 20))
            if not chunk:
                raise OSError(f"{path} shrank while it was uploaded")
            size -= len(chunk)
            yield chunk


def _whole(reply: Any) -> bytes:
    return reply.read()


class RestBucket(Bucket):
    def __init__(self, url: str) -> None:
        self.url = url
        server = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
        self.objects = f"{server}/storage/v1/b/{url[len('gs://') :]}/o"
        self.uploads = self.objects.replace("/storage/v1/", "/upload/storage/v1/", 1)

    def _object(self, key: str) -> str:
        return f"{self.objects}/{quote(key, safe='')}"

    def _put(self, key: str, body: bytes | Path, **conditions: int) -> None:
        query = urlencode({"uploadType": "media", "name": key, **conditions}, quote_via=quote)
        call(f"{self.uploads}?{query}", _whole, "POST", body)

    def read(self, key: str) -> bytes | None:
        try:
            return call(self._object(key) + "?alt=media", _whole)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def permissions(self, wanted: list[str]) -> list[str]:
        """Those that this host's account has on the bucket."""
        query = urlencode({"permissions": wanted}, doseq=True)
        return call(f"{self.objects.removesuffix('/o')}/iam/testPermissions?{query}", json.load).get("permissions", [])

    def size(self, key: str) -> int | None:
        try:
            return int(call(self._object(key), json.load)["size"])
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def write(self, key: str, data: bytes) -> None:
        self._put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        try:
            self._put(key, data, ifGenerationMatch=0)
        except ApiError as error:
            if error.status != 412:
                raise
            return self.read(key) == data  # a retry meets its own first try when only the reply was lost
        return True

    def delete(self, key: str) -> None:
        try:
            call(self._object(key), _whole, "DELETE")
        except ApiError as error:
            if error.status != 404:
                raise

    def items(self, prefix: str) -> list[Item]:
        found, query = [], {"prefix": prefix, "fields": "items(name,size,updated),nextPageToken"}
        while True:
            page = call(f"{self.objects}?{urlencode(query, quote_via=quote)}", json.load)
            for item in page.get("items", []):
                updated = datetime.fromisoformat(item["updated"].replace("Z", "+00:00"))
                if not item["name"].endswith("/"):
                    found.append(Item(item["name"], int(item["size"]), updated.timestamp()))
            if not page.get("nextPageToken"):
                return sorted(found)
            query["pageToken"] = page["nextPageToken"]

    def upload(self, key: str, source: Path) -> None:
        self._put(key, source)

    def copy(self, key: str, to: str) -> None:
        """Google may need several requests for a large object."""
        url = f"{self._object(key)}/rewriteTo/b/{self.url[len('gs://') :]}/o/{quote(to, safe='')}"
        try:
            reply = call(url, json.load, "POST")
            while not reply["done"]:
                reply = call(f"{url}?{urlencode({'rewriteToken': reply['rewriteToken']})}", json.load, "POST")
        except ApiError as error:
            if error.status != 404:
                raise
            raise FileNotFoundError(f"{self.locate(key)} does not exist") from None

    def download(self, key: str, target: Path, size: int | None = None) -> None:
        def save(reply: Any) -> None:
            with draft_of(target) as draft:
                with draft.open("wb") as file:
                    shutil.copyfileobj(reply, file, 1 << 20)
                if reply.length:  # reading in pieces does not notice a reply that was cut short
                    raise http.client.IncompleteRead(b"", reply.length)
                draft.replace(target)

        try:
            call(self._object(key) + "?alt=media", save)
        except ApiError as error:
            if error.status != 404:
                raise
            raise FileNotFoundError(f"{self.locate(key)} does not exist") from None
