"""Cloud Storage's JSON API and multipart uploads, in memory. It enforces generation preconditions and grants."""

import base64
import hashlib
import json
import re
import time
import uuid
from dataclasses import dataclass
from urllib.parse import quote

import google_crc32c

from tests.standins.web import Refusal, Reply, Request, page_of, route, timestamp

BUCKET = r"/storage/v1/b/([^/]+)"
OBJECT = BUCKET + r"/o/(.+)"
XML_OBJECT = r"/([^/]+)/((?:runs|scratch|cache|data|bundles|mine)(?:/|%2F).+)"
SMALLEST_PART = 5 << 20  # bytes in any part of a multipart upload but the last


class Assembled:
    """The parts of a multipart upload, which slice like bytes. Joining them would take twice the memory."""

    def __init__(self, parts):
        self.parts = parts

    def __len__(self):
        return sum(map(len, self.parts))

    def __getitem__(self, span):
        (start, end, _), found = span.indices(len(self)), []
        for part in self.parts:
            found.append(part[max(start, 0) : max(end, 0)])
            start, end = start - len(part), end - len(part)
        return b"".join(filter(None, found))


@dataclass
class Blob:
    data: bytes | Assembled
    resource: dict


def _hashes(data):
    """What a multipart upload has made has no MD5."""
    is_assembled, crc = isinstance(data, Assembled), google_crc32c.Checksum()
    for part in data.parts if is_assembled else [data]:
        crc.update(part)
    digests = {"crc32c": crc.digest()} | ({} if is_assembled else {"md5Hash": hashlib.md5(data).digest()})
    return {name: base64.b64encode(digest).decode() for name, digest in digests.items()}


def _parts(request):
    """The headers and the body of each part of a multipart request."""
    boundary = re.search(r"""boundary=["']?([^"';]+)""", request.headers["content-type"])[1].encode()
    newline = b"\r\n" if b"--" + boundary + b"\r\n" in request.body else b"\n"
    pieces = (newline + request.body.lstrip()).split(newline + b"--" + boundary)[1:]
    return [piece.split(newline * 2, 1) for piece in pieces if not piece.startswith(b"--") and newline * 2 in piece]


class Storage:
    name = "storage"

    def __init__(self, cloud):
        self.cloud = cloud
        self.buckets = {}  # name: resource
        self.blobs = {}  # bucket: {key: Blob}
        self.uploads = {}
        self.multipart_uploads = {}  # the unfinished ones, whose parts Google bills. ID: {part's number: bytes}
        self.generation = time.time_ns() // 1000

    def add_bucket(self, name, location="US-CENTRAL2", **fields):
        if name in self.buckets:
            raise Refusal(409, "Your previous request to create the named bucket succeeded and you already own it.")
        self.buckets[name] = {"kind": "storage#bucket", "id": name, "name": name, "location": location, **fields}
        self.blobs[name] = {}
        return self.buckets[name]

    def put(self, bucket, key, data, **fields):
        self.generation += 1
        now, link = timestamp(time.time()), f"{self.cloud.url}/download/storage/v1/b/{bucket}/o/{quote(key, safe='')}"
        resource = {
            "contentType": fields.get("contentType") or "application/octet-stream",
            **({"metadata": fields["metadata"]} if fields.get("metadata") else {}),
            "kind": "storage#object",
            "id": f"{bucket}/{key}/{self.generation}",
            "bucket": bucket,
            "name": key,
            "size": str(len(data)),
            "generation": str(self.generation),
            "metageneration": "1",
            "timeCreated": now,
            "updated": now,
            "mediaLink": f"{link}?generation={self.generation}&alt=media",
            **_hashes(data),
        }
        self.blobs[bucket][key] = Blob(data, resource)
        return resource

    def _open(self, request, bucket, verb, key=""):
        if bucket not in self.buckets:
            raise Refusal(404, "The specified bucket does not exist.")
        self.cloud.iam.require(request, f"storage.objects.{verb}", f"projects/_/buckets/{bucket}/objects/{key}")
        return self.blobs[bucket]

    def _blob(self, request, bucket, key, verb="get"):
        blob = self._open(request, bucket, verb, key).get(key)
        if blob is None or request.query.get("generation", "0") not in ("0", blob.resource["generation"]):
            raise Refusal(404, f"No such object: {bucket}/{key}")
        self._check(request, blob)
        return blob

    def _check(self, request, blob):
        generation = blob.resource["generation"] if blob else "0"
        if request.query.get("ifGenerationMatch", generation) != generation:
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        if request.query.get("ifGenerationNotMatch") == generation:
            raise Refusal(304, "")

    def _write(self, request, bucket, key, data, fields):
        self._check(request, earlier := self._open(request, bucket, "create", key).get(key))
        if earlier:
            self._open(request, bucket, "delete", key)  # as overwriting takes
        if any(len(value) > 4 << 10 for value in (fields.get("metadata") or {}).values()):
            raise Refusal(400, "The metadata part is too large.")
        return self.put(bucket, key, data, **{k: v for k, v in fields.items() if k in ("contentType", "metadata")})

    @route("GET POST", r"/storage/v1/b/?")
    def all_buckets(self, request):
        if request.method == "POST":
            return self.add_bucket(**request.json)
        return {"items": [b for name, b in self.buckets.items() if name.startswith(request.query.get("prefix", ""))]}

    @route("GET", BUCKET + "/?")
    def get_bucket(self, request, bucket):
        self._open(request, bucket, "list")
        return self.buckets[bucket]

    @route("GET", BUCKET + "/iam/testPermissions")
    def test_permissions(self, request, bucket):
        resource = f"projects/_/buckets/{bucket}/objects/"
        held = [name for name in request.lists["permissions"] if self.cloud.iam.allows(request, name, resource)]
        return {"permissions": held} if held else {}

    @route("GET", BUCKET + "/o/?")
    def list(self, request, bucket):
        blobs, query = self._open(request, bucket, "list"), request.query
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        entries = {}
        for key in sorted(key for key in blobs if key.startswith(prefix)):
            if query.get("startOffset", "") <= key < query.get("endOffset", "\U0010ffff"):
                cut = key.find(delimiter, len(prefix)) if delimiter else -1
                if cut >= 0:
                    entries[key[: cut + 1], 0] = key[: cut + 1]
                if cut < 0 or (cut == len(key) - 1 and query.get("includeTrailingDelimiter", "").lower() == "true"):
                    entries[key, 1] = blobs[key].resource
        page = page_of(request, list(entries.values()), "all", min(int(query.get("maxResults", 1000)), 1000))
        found = page.pop("all")
        page |= {
            "items": [e for e in found if isinstance(e, dict)],
            "prefixes": [e for e in found if isinstance(e, str)],
        }
        return {"kind": "storage#objects", **{name: value for name, value in page.items() if value}}

    @route("GET", "(?:/download)?" + OBJECT)
    def get(self, request, bucket, key):
        blob = self._blob(request, bucket, key)
        if request.query.get("alt") != "media":
            return blob.resource
        resource, size = blob.resource, len(blob.data)
        headers = {
            "Content-Type": resource["contentType"],
            "x-goog-generation": resource["generation"],
            "x-goog-metageneration": "1",
            "x-goog-stored-content-length": size,
        }
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
        if not span:
            md5 = f",md5={resource['md5Hash']}" if "md5Hash" in resource else ""
            return Reply(blob.data[:], 200, headers | {"x-goog-hash": f"crc32c={resource['crc32c']}{md5}"})
        first = int(span[1]) if span[1] else max(0, size - int(span[2]))
        last = min(int(span[2]), size - 1) if span[1] and span[2] else size - 1
        if first >= size:
            raise Refusal(416, "The requested range cannot be satisfied.")
        return Reply(blob.data[first : last + 1], 206, headers | {"Content-Range": f"bytes {first}-{last}/{size}"})

    @route("GET", XML_OBJECT)
    def read(self, request, bucket, key):
        """The XML API's form, which gcsfuse uses."""
        request.query["alt"] = "media"
        return self.get(request, bucket, key)

    @route("PATCH", OBJECT)
    def patch(self, request, bucket, key):
        resource = self._blob(request, bucket, key, "update").resource
        resource["metadata"] = resource.get("metadata", {}) | (request.json.get("metadata") or {})
        resource |= {"metageneration": str(int(resource["metageneration"]) + 1), "updated": timestamp(time.time())}
        return resource

    @route("DELETE", OBJECT)
    def delete(self, request, bucket, key):
        self._blob(request, bucket, key, "delete")
        del self.blobs[bucket][key]
        return Reply(code=204)

    @route("POST", BUCKET + r"/o/(.+)/(copy|rewrite)To/b/([^/]+)/o/(.+)")
    def copy(self, request, bucket, key, verb, to_bucket, to_key):
        blob = self._blob(Request("GET", "", request.headers), bucket, key)
        resource = self._write(request, to_bucket, to_key, blob.data, blob.resource)
        sizes = {"totalBytesRewritten": resource["size"], "objectSize": resource["size"]}
        return resource if verb == "copy" else {"done": True, "resource": resource, **sizes}

    @route("POST", BUCKET + r"/o/(.+)/compose")
    def compose(self, request, bucket, key):
        """gcsfuse appends to a large object this way."""
        plain, wish = Request("GET", "", request.headers), request.json
        data = b"".join(self._blob(plain, bucket, source["name"]).data[:] for source in wish["sourceObjects"])
        return self._write(request, bucket, key, data, wish.get("destination", {}))

    @route("POST PUT DELETE", "/upload" + BUCKET + "/o")
    def upload(self, request, bucket):
        query = request.query
        if "upload_id" in query:
            return self._continue(request, bucket)
        if query.get("uploadType") == "resumable":
            self._open(request, bucket, "create")
            self.uploads[ticket := uuid.uuid4().hex] = (request, bytearray())
            return Reply(
                headers={"Location": f"{self.cloud.url}{request.path}?uploadType=resumable&upload_id={ticket}"}
            )
        fields, data = {"contentType": request.headers.get("content-type")}, request.body
        if query.get("uploadType") == "multipart":
            (_, head), (headers, data) = _parts(request)
            fields = {"contentType": re.search(rb"(?i)content-type: *(\S+)", headers)[1].decode(), **json.loads(head)}
        return self._write(request, bucket, fields.get("name") or query["name"], data, fields)

    def _continue(self, request, bucket):
        opening, data = self.uploads[request.query["upload_id"]]
        if request.method == "DELETE":
            return Reply(code=499)
        span = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", request.headers.get("content-range", "bytes */0"))
        if span[1]:
            data[int(span[1]) :] = request.body
        if span[2] == "*" or len(data) < int(span[2]):
            headers = {"Range": f"bytes=0-{len(data) - 1}"} if data else {}
            if request.headers.get("x-guploader-no-308") == "yes":  # Go's client, for which 308 is a redirect
                return Reply(headers=headers | {"X-Http-Status-Code-Override": "308"})
            return Reply(code=308, headers=headers)
        del self.uploads[request.query["upload_id"]]
        return self._write(
            opening, bucket, opening.json.get("name") or opening.query["name"], bytes(data), opening.json
        )

    @route("POST PUT DELETE", XML_OBJECT)
    def multipart_upload(self, request, bucket, key):
        """The XML API's upload in parts, which Google's transfer_manager uses."""
        self._open(request, bucket, "create", key)
        if request.url.endswith("?uploads"):
            self.multipart_uploads[ticket := uuid.uuid4().hex] = {}
            result = f'<Result xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><UploadId>{ticket}</UploadId></Result>'
            return Reply(result.encode())
        if (ticket := request.query["uploadId"]) not in self.multipart_uploads:
            raise Refusal(404, "The requested upload was not found.")
        if request.method == "PUT":
            self.multipart_uploads[ticket][int(request.query["partNumber"])] = request.body
            crc = _hashes(Assembled([request.body]))["crc32c"]
            return Reply(headers={"ETag": f'"{crc}"', "x-goog-hash": f"crc32c={crc}"})
        if request.method == "POST":
            numbers = re.findall(rb"<PartNumber>(\d+)<", request.body)
            parts = [self.multipart_uploads[ticket][int(number)] for number in numbers]
            if any(len(part) < SMALLEST_PART for part in parts[:-1]):
                raise Refusal(400, "Your proposed upload is smaller than the minimum object size.")
            self._write(request, bucket, key, Assembled(parts), {})
        del self.multipart_uploads[ticket]
        return Reply(code=200 if request.method == "POST" else 204)

    @route("POST", "/batch/storage/v1")
    def batch(self, request):
        answers = b""
        for headers, inner in _parts(request):
            method, url = inner.decode().split()[:2]
            reply = self.cloud.answer(Request(method, url, request.headers))
            named = re.search(rb"(?i)content-id: *<(.+)>", headers)
            answers += b"--batch\r\nContent-Type: application/http\r\nContent-ID: <response-%s>\r\n\r\n" % (
                named[1] if named else b"0"
            )
            answers += b"HTTP/1.1 %d Done\r\nContent-Length: %d\r\n\r\n%s\r\n" % (
                reply.code,
                len(reply.body),
                reply.body,
            )
        return Reply(answers + b"--batch--\r\n", 200, {"Content-Type": "multipart/mixed; boundary=batch"})
