"""The stand-in's HTTP plumbing: routes, and errors in Google's format."""

import json
import re
import traceback
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
    412: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


class Refusal(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


@dataclass
class Request:
    method: str
    url: str
    headers: dict = field(default_factory=dict)  # with lower-case names
    body: bytes = b""
    origin: object = None  # the Cloud Run execution that sent it

    def __post_init__(self):
        parts = urlsplit(self.url)
        self.path, self.lists = parts.path, parse_qs(parts.query)
        self.query = {name: values[0] for name, values in self.lists.items()}

    @property
    def json(self):
        return json.loads(self.body or b"{}")

    @property
    def account(self):
        """The service account that calls, or None for the project's owner."""
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        return token if "@" in token else None


@dataclass
class Reply:
    body: bytes = b""
    code: int = 200
    headers: dict = field(default_factory=dict)


def as_json(value, code=200):
    return Reply(json.dumps(value).encode(), code, {"Content-Type": "application/json; charset=UTF-8"})


def as_error(refusal):
    error = {"code": refusal.code, "message": str(refusal), "status": STATUSES.get(refusal.code, "INTERNAL")}
    return as_json({"error": error}, refusal.code)


def timestamp(at):
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def route(methods, pattern):
    """Marks a method of a service. It gets the request and the pattern's groups, and returns JSON or a Reply."""

    def mark(function):
        function.route = (methods.split(), re.compile(pattern))
        return function

    return mark


def find_handler(service, request):
    for function in vars(type(service)).values():
        methods, pattern = getattr(function, "route", ((), None))
        if request.method in methods and (match := pattern.fullmatch(request.path)):
            return function, [group and unquote(group) for group in match.groups()]
    return None


def page_of(request, items, key, size):
    start = int(request.query.get("pageToken") or 0)
    page = {key: items[start : start + size]}
    return page | ({"nextPageToken": str(start + size)} if start + size < len(items) else {})


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request on purpose."""


def serve(answer):
    """A server on a free loopback port that passes every request to `answer`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def read_body(self):
            if self.headers.get("Transfer-Encoding") != "chunked":
                size = int(self.headers.get("Content-Length") or 0)
                body = self.rfile.read(size)
                if len(body) < size:
                    raise ConnectionError("the request was cut short")
                return body
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
            return body

        def respond(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(self.command, self.path, headers, self.read_body())
            try:
                reply = answer(request)
            except Exception:
                traceback.print_exc()
                reply = as_error(Refusal(400, f"The stand-in crashed: {traceback.format_exc()}"))
            self.send_response(reply.code)
            for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(reply.body)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

        def log_message(self, *_):
            pass

    return _Server(("127.0.0.1", 0), Handler)
