"""An interpreter for the part of the Workflows language that the stacks use.

Where Google's docs leave a doubt it is strict: `and` and `or` evaluate both sides, and what a loop or an `except`
first assigns is gone afterwards.
"""

import ast
import base64
import json
import re
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import yaml

TYPE_NAMES = {dict: "map", list: "list", str: "string", bytes: "bytes", int: "integer", float: "double"}
LIBRARY = {"sys", "json", "map", "text", "time", "base64"}
LONGEST_EXPRESSION = 400


class Raised(Exception):
    pass


class Returned(Exception):
    pass


class _AsPython(ast.NodeTransformer):
    def visit_Attribute(self, node):
        """In a workflow, a.b looks up a key."""
        if isinstance(node.value, ast.Name) and node.value.id in LIBRARY:
            return node
        return ast.Subscript(self.visit(node.value), ast.Constant(node.attr), ast.Load())

    def visit_BoolOp(self, node):
        sides = ast.List([self.visit(each) for each in node.values], ast.Load())
        return ast.Call(ast.Name("all" if isinstance(node.op, ast.And) else "any", ast.Load()), [sides], [])


@cache
def _compiled(expression):
    assert len(expression) <= LONGEST_EXPRESSION, expression
    return compile(ast.fix_missing_locations(_AsPython().visit(ast.parse(expression, mode="eval"))), "", "eval")


@cache
def _parsed(source):
    return yaml.safe_load(source)


def _get(value, keys):
    for key in [keys] if isinstance(keys, str) else keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _parse_time(text):
    if re.search(r"\.\d{7}", text):
        raise ValueError(f"{text} is finer than a microsecond")
    return datetime.fromisoformat(text).timestamp()


class Execution:
    def __init__(self, send, now):
        """`send` takes a method, a URL, any body, and `anonymous=True` where the call carries no token."""
        self.send, self.variables, self.steps = send, {}, 0
        self.functions = {
            "__builtins__": {"all": all, "any": any, "len": len, "int": int, "string": str},
            "null": None,
            "true": True,
            "false": False,
            "sys": SimpleNamespace(now=lambda: now),
            "json": SimpleNamespace(decode=json.loads),
            "map": SimpleNamespace(get=_get),
            "text": SimpleNamespace(
                url_encode=lambda text: quote(text, safe=""),
                split=str.split,
                substring=lambda text, start, end: text[start:end],
            ),
            "time": SimpleNamespace(parse=_parse_time),
            "base64": SimpleNamespace(decode=base64.b64decode),
            "default": lambda value, fallback: fallback if value is None else value,
            "get_type": lambda value: TYPE_NAMES.get(type(value), "null"),
        }

    def run(self, source, argument):
        self.workflows = _parsed(source)
        return self.enter("main", {self.workflows["main"]["params"][0]: argument})

    def enter(self, name, arguments):
        assert sorted(arguments) == sorted(self.workflows[name]["params"]), name
        outer, self.variables = self.variables, arguments
        try:
            self.do({"steps": self.workflows[name]["steps"]})
        except Returned as returned:
            return returned.args[0]
        finally:
            self.variables = outer
        return None

    @contextmanager
    def scope(self, name, value):
        before = set(self.variables)
        self.variables[name] = value
        yield
        for added in self.variables.keys() - before:
            del self.variables[added]

    def value(self, given):
        if isinstance(given, list):
            return [self.value(item) for item in given]
        if isinstance(given, dict):
            return {key: self.value(item) for key, item in given.items()}
        if not isinstance(given, str) or not (match := re.fullmatch(r"\$\{(.*)\}", given)):
            return given
        try:
            return eval(_compiled(match[1]), self.functions, self.variables)
        except (LookupError, TypeError, ValueError) as error:
            raise Raised({"message": f"{error!r} in {given}", "tags": [type(error).__name__]}) from None

    def do(self, step):
        match step:
            case {"try": body, "except": {"as": name, "steps": steps}}:
                try:
                    self.do(body)
                except Raised as raised:
                    with self.scope(name, raised.args[0]):
                        self.do({"steps": steps})
            case {"steps": steps}:
                for named in steps:
                    (inner,) = named.values()
                    self.steps += 1
                    self.do(inner)
            case {"assign": assignments}:
                for assignment in assignments:
                    self.variables |= self.value(assignment)
            case {"for": {"value": name, "in": items, "steps": steps}}:
                for item in self.value(items):
                    with self.scope(name, item):
                        self.do({"steps": steps})
            case {"switch": branches}:
                if chosen := next((branch for branch in branches if self.value(branch["condition"])), None):
                    self.do(chosen)
            case {"call": "http.get" | "http.request", "args": arguments}:
                self.variables[step.get("result", "")] = self.call(**self.value(arguments))
            case {"call": name, "args": arguments}:
                result = self.enter(name, self.value(arguments))
                self.variables[step.get("result", "")] = result
            case {"raise": error}:
                raise Raised(self.value(error))
            case {"return": value}:
                raise Returned(self.value(value))
            case _:
                raise NotImplementedError(step)

    def call(self, url, timeout, auth=None, method="GET", query=None, body=None):
        assert auth in (None, {"type": "OAuth2"})
        content = [json.dumps(body).encode()] if body else []
        url += f"?{urlencode(query)}" if query else ""
        reply = self.send(method, url, *content, **({} if auth else {"anonymous": True}))
        kind = reply.headers.get("Content-Type", "")
        body = json.loads(reply.body) if "json" in kind else reply.body.decode() if "text/" in kind else reply.body
        if reply.code >= 400:
            raise Raised({"code": reply.code, "body": body, "tags": ["HttpError"]})
        return {"code": reply.code, "body": body}
