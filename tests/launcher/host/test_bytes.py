"""The host's handling of text that it does not control."""

import ast
import base64
import os
import sys
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import launcher.host
from launcher.host.patterns import matches
from launcher.host.secrets import Masker
from launcher.host.text import pack, unpack


@given(st.one_of(st.binary(), st.just("\U0010ff90é".encode())))
def test_any_argument_survives_being_stored(data):
    stored = msgspec.json.encode(pack(os.fsdecode(data)))
    assert os.fsencode(unpack(msgspec.json.decode(stored))) == data


@given(
    st.text("abc", max_size=30),
    st.lists(st.integers(0, 30)),
    st.sets(st.text("abc", min_size=2, max_size=5), max_size=3),
)
def test_masking_does_not_depend_on_where_reads_end(text, cuts, secrets):
    data, values = text.encode(), [secret.encode() for secret in secrets]
    whole, split = Masker(values), Masker(values)
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)])]
    masked = b"".join(map(split.feed, pieces)) + split.flush()
    assert masked == whole.feed(data) + whole.flush()
    assert not any(value in masked for value in values)


def test_a_secret_is_masked_by_line_and_as_json():
    masker = Masker([b'{\n"key": "abcdefgh"\n}\n'])
    text = b'{ and "key": "abcdefgh" and {\\n\\"key\\": \\"abcdefgh\\"\\n}!'
    assert masker.feed(text) + masker.flush() == b"{ and *** and ***!"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.json", ["a.json", "x/b.json", "x/y/c.json"]),
        ("x", ["x/b.json", "x/y/c.json"]),
        ("./x/y/", ["x/y/c.json"]),
        ("**/*.json", ["a.json", "x/b.json", "x/y/c.json"]),
        ("b.json", ["x/b.json"]),
        ("a", []),
    ],
)
def test_collect_patterns(pattern, expected):
    assert [path for path in ("a.json", "a.txt", "x/b.json", "x/y/c.json") if matches(path, pattern)] == expected


@pytest.mark.parametrize("file", sorted(Path(launcher.host.__file__).parent.rglob("*.py")), ids=lambda file: file.name)
def test_host_code_needs_only_python_3_10_and_its_standard_library(file):
    imported = set()
    for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.split(".")[0])
    assert imported <= sys.stdlib_module_names - {"tomllib"}


@given(
    st.binary(max_size=5),
    st.binary(min_size=12, max_size=40).map(lambda data: b"(" + data + b")"),
    st.binary(max_size=5),
)
def test_a_secret_is_masked_in_base64_wherever_it_begins_and_in_a_url(before, secret, after):
    for text in (base64.b64encode(before + secret + after), base64.urlsafe_b64encode(secret), quote(secret).encode()):
        masker = Masker([secret])
        assert len((masker.feed(text) + masker.flush()).replace(b"*", b"")) <= 20
