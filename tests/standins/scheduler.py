"""Cloud Scheduler, and an interpreter for the part of the Workflows language that the stacks use."""

import ast
import base64
import json
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import yaml
from croniter import croniter

from tests.standins.web import Refusal, Request, route

TYPE_NAMES = {dict: "map", list: "list", str: "string", bytes: "bytes", int: "integer", float: "double"}
LIBRARY = {"sys", "json", "map"}


class Raised(Exception):
    pass


class Returned(Exception):
    pass


class _Fields(ast.NodeTransformer):
    """In a workflow, a.b looks up a key."""

    def visit_Attribute(self, node):
        if isinstance(node.value, ast.Name) and node.value.id in LIBRARY:
            return node
        return ast.Subscript(self.visit(node.value), ast.Constant(node.attr), ast.Load())


class Execution:
    def __init__(self, send, now):
        self.send, self.variables = send, {}
        self.functions = {
            "__builtins__": {},
            "null": None,
            "sys": SimpleNamespace(now=lambda: now),
            "json": SimpleNamespace(decode=json.loads),
            "map": SimpleNamespace(get=lambda value, key: value.get(key)),
            "default": lambda value, fallback: fallback if value is None else value,
            "get_type": lambda value: TYPE_NAMES[type(value)],
        }

    def run(self, source, argument):
        main = yaml.safe_load(source)["main"]
        self.variables[main["params"][0]] = argument
        try:
            self.do({"steps": main["steps"]})
        except Returned as returned:
            return returned.args[0]
        return None

    def value(self, given):
        if isinstance(given, dict):
            return {key: self.value(item) for key, item in given.items()}
        if not isinstance(given, str) or not (match := re.fullmatch(r"\$\{(.*)\}", given)):
            return given
        code = compile(ast.fix_missing_locations(_Fields().visit(ast.parse(match[1], mode="eval"))), "", "eval")
        try:
            return eval(code, self.functions, self.variables)
        except (KeyError, TypeError, ValueError) as error:
            raise Raised({"message": str(error), "tags": [type(error).__name__]}) from None

    def do(self, step):
        match step:
            case {"try": body, "except": {"as": name, "steps": steps}}:
                try:
                    self.do(body)
                except Raised as raised:
                    self.variables[name] = raised.args[0]
                    self.do({"steps": steps})
            case {"steps": steps}:
                for named in steps:
                    (inner,) = named.values()
                    self.do(inner)
            case {"assign": assignments}:
                for assignment in assignments:
                    self.variables |= self.value(assignment)
            case {"for": {"value": name, "in": items, "steps": steps}}:
                for item in self.value(items):
                    self.variables[name] = item
                    self.do({"steps": steps})
            case {"switch": branches}:
                if chosen := next((branch for branch in branches if self.value(branch["condition"])), None):
                    self.do(chosen)
            case {"call": "http.get" | "http.request", "args": arguments}:
                self.variables[step.get("result", "")] = self.call(**self.value(arguments))
            case {"raise": error}:
                raise Raised(self.value(error))
            case {"return": value}:
                raise Returned(self.value(value))
            case _:
                raise NotImplementedError(step)

    def call(self, url, auth, timeout, method="GET", query=None):
        assert auth == {"type": "OAuth2"}
        reply = self.send(method, url + (f"?{urlencode(query)}" if query else ""))
        kind = reply.headers.get("Content-Type", "")
        body = json.loads(reply.body) if "json" in kind else reply.body.decode() if "text/" in kind else reply.body
        if reply.code >= 400:
            raise Raised({"code": reply.code, "body": body, "tags": ["HttpError"]})
        return {"code": reply.code, "body": body}


class Scheduler:
    name = "workflowexecutions"
    HOSTS = {"v2": "tpu", "compute": "compute", "download": "storage", "v1": "workflowexecutions"}

    def __init__(self, cloud):
        self.cloud = cloud
        self.jobs = {}  # id: Pulumi's inputs
        self.workflows = {}
        self.looked = {}  # id: the time up to which its schedule has been served
        self.sent = []  # (account, method, url, status), of jobs and workflows alike
        self.now = 0.0

    def send(self, account, method, url, body=b""):
        parts = urlsplit(url)
        assert f"https://{parts.netloc}" == f"https://{self.HOSTS[parts.path.split('/')[1]]}.googleapis.com", url
        reply = self.cloud.answer(Request(method, url, {"authorization": f"Bearer {account}"}, body))
        self.sent.append((account, method, url, reply.code))
        return reply

    def fire(self, now, only=""):
        self.now = now
        for name, job in list(self.jobs.items()):
            assert job["timeZone"] == "Etc/UTC"
            since = datetime.fromtimestamp(self.looked.setdefault(name, time.time()), UTC)
            is_due = job["schedule"] == "* * * * *" or croniter(job["schedule"], since).get_next(float) <= now
            if is_due and name.endswith(only):
                self.looked[name], target = now, job["httpTarget"]
                account, body = target["oauthToken"]["serviceAccountEmail"], base64.b64decode(target.get("body", ""))
                for _ in range(1 + int(job.get("retryConfig", {}).get("retryCount", 0))):
                    if self.send(account, target["httpMethod"], target["uri"], body).code < 300:
                        break

    @route("POST", "/v1/(projects/[^/]+/locations/[^/]+/workflows/[^/]+)/executions")
    def execute(self, request, name):
        self.cloud.iam.require(request, "workflows.executions.create", name)
        if name not in self.workflows:
            raise Refusal(404, f"Resource '{name}' was not found")
        workflow = self.workflows[name]
        account = workflow["serviceAccount"].rpartition("/")[2]
        execution = Execution(lambda method, url: self.send(account, method, url), self.now)
        with suppress(Raised):  # a run that fails was still started, which is all that the caller hears
            execution.run(workflow["sourceContents"], json.loads(request.json["argument"]))
        return {"name": f"{name}/executions/{len(self.sent)}"}
