import pytest

from launcher.common.errors import UsageError
from launcher.pulumi import stack_file

FILE = """\
# A pod.
config:
  gcp:project: mine
  tpu-stacks:accelerator: v4-8 # small
  tpu-stacks:zones:
    - us-central2-b
  # tpu-stacks:maxHours: 12
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "Pulumi.pod.yaml"


def test_an_edit_keeps_comments_and_other_keys(path):
    path.write_text(FILE)
    stack_file.edit(path, {"accelerator": "l4", "zones": "us-east1-b,us-east1-c", "hosts": "2", "gpuType": None})
    assert path.read_text().splitlines() == [
        "# A pod.",
        "config:",
        "  gcp:project: mine",
        "  tpu-stacks:accelerator: l4 # small",
        "  tpu-stacks:zones: us-east1-b,us-east1-c",
        "  # tpu-stacks:maxHours: 12",
        "  tpu-stacks:hosts: '2'",
    ]


def test_a_file_saved_on_windows_without_namespaces_is_edited_alike(path):
    path.write_bytes(b"\xef\xbb\xbfconfig:\r\n    accelerator: t4\r\n\r\n    gpuCount: 2")
    stack_file.edit(path, {"accelerator": "a100", "gpuCount": None})
    assert path.read_bytes() == b"\xef\xbb\xbfconfig:\r\n    accelerator: a100\r\n\r\n"


def test_a_config_on_one_line_is_edited(path):
    path.write_text("config: {accelerator: v4-8, hosts: 2}\n")
    stack_file.edit(path, {"accelerator": "v4-32", "hosts": None})
    assert path.read_text() == "config: {accelerator: v4-32}\n"


ENTRIES = {
    "a": '  a: "1" # about a\n',
    "b": "  tpu-stacks:b:\n    - x\n    - y\n",
    "c": "  c: [x, y] # about c\n",
    "d": "  d: ['no']\n",
}


def commented(keys, ending):
    entries = "".join(f"{ENTRIES[key] * (key in keys)}  # below {key}\n" for key in ENTRIES)
    return f"# top\nconfig:\n  # first\n{entries}  e: kept\n".removesuffix("  e: kept\n" * ending[0]) + ending[1]


@pytest.mark.parametrize("ending", [(False, ""), (True, ""), (True, "environment:\n  - lab\n")])
@pytest.mark.parametrize("removed", ["a", "b", "c", "d", "ab", "ba", "cd", "dc", "bdc"])
def test_removing_keys_keeps_every_other_line(path, removed, ending):
    path.write_text(commented("abcd", ending))
    stack_file.edit(path, dict.fromkeys(removed))
    assert path.read_text() == commented(set("abcd") - set(removed), ending)


@pytest.mark.parametrize("ending", [(False, ""), (True, ""), (True, "environment:\n  - lab\n")])
@pytest.mark.parametrize(("key", "line"), [("a", 'a: "z" # about a'), ("b", "tpu-stacks:b: z"), ("d", "d: z")])
def test_setting_a_key_keeps_every_other_line(path, key, line, ending):
    path.write_text(commented("abcd", ending))
    stack_file.edit(path, {key: "z"})
    assert path.read_text() == commented("abcd", ending).replace(ENTRIES[key], f"  {line}\n")


def test_values_are_read_as_text(path):
    path.write_bytes(b"\xef\xbb\xbfconfig:\r\n  a: 010\r\n  b: [true, 1.50]\r\n")
    assert stack_file.read_yaml(path) == {"config": {"a": "010", "b": ["true", "1.50"]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [("config:\n  a: 1\n  tpu-stacks:a: 2", "sets a twice"), ("a: [", "not valid YAML"), ("- a", "keys and values")],
)
def test_a_mistake_in_the_file_is_named(path, text, message):
    path.write_text(text)
    with pytest.raises(UsageError, match=message):
        stack_file.read_yaml(path)


def test_a_file_in_utf_16_is_edited_and_stays_so(path):
    path.write_bytes("config:\r\n  accelerator: t4 # café\r\n".encode("utf-16"))
    stack_file.edit(path, {"accelerator": "l4"})
    assert path.read_bytes() == "config:\r\n  accelerator: l4 # café\r\n".encode("utf-16")


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("# café".encode("cp1252"), "Save it as UTF-8"),
        (b"config:\n\tspot: true", "in line 2: found character"),
        (b"config:\n  spot: true\n  maxHours:1\n", "in line 3 to 4: could not find expected ':'"),
        (b"config:\n  accelerator: {{ kind }}", "line 2: a key must be a name"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(path, data, said):
    path.write_bytes(data)
    with pytest.raises(UsageError, match=said):
        stack_file.read_yaml(path)
