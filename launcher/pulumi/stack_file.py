"""Reading and editing Pulumi's YAML files."""

import io
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError
from launcher.common.naming import NAME
from launcher.host.files import write_atomically
from launcher.project.root import Project

BOM = "\ufeff"
_SALT = re.compile(rb"^encryptionsalt:.*\n", re.MULTILINE)


def read_yaml(path: Path) -> dict[str, Any]:
    """Every value is read as text, which is how Pulumi hands config to the program."""
    from ruamel.yaml import YAML, BaseConstructor, YAMLError
    from ruamel.yaml.reader import ReaderError

    class Constructor(BaseConstructor):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            if odd := [key for key, _ in node.value if not isinstance(key.value, str)]:
                line = odd[0].start_mark.line + 1
                raise UsageError(f"{path}, line {line}: a key must be a name. Fill in any {{{{ placeholder }}}} there.")
            keys = [str(key.value).removeprefix(f"{NAME}:") for key, _ in node.value]
            if twice := [key for key in keys if keys.count(key) > 1]:
                raise UsageError(f"{path} sets {twice[0]} twice. Remove one.")
            return super().construct_mapping(node, deep)

    yaml = YAML(typ="base", pure=True)
    yaml.Constructor = Constructor
    try:
        value = yaml.load(path.read_bytes())
    except ReaderError as error:
        raise UsageError(f"{path} is not UTF-8 text, or holds a control character. Save it as UTF-8.") from error
    except YAMLError as error:
        mark, problem = getattr(error, "context_mark", None), getattr(error, "problem", error)
        lines = sorted({each.line + 1 for each in (mark, getattr(error, "problem_mark", None)) if each})
        raise UsageError(
            f"{path} is not valid YAML, in line {' to '.join(map(str, lines))}: {problem}. "
            "Write each key as `key: value`, and indent with spaces."
        ) from error
    if not isinstance(value, dict | None):
        raise UsageError(f"{path} must hold keys and values, as stacks/Pulumi.local.yaml does. Correct it.")
    return value or {}


def write_yaml(path: Path, settings: Mapping[str, Any]) -> None:
    """Write a file that only programs read. JSON is YAML in which no parser can take text for a number or a date."""
    write_atomically(path, json.dumps(settings, indent=2, ensure_ascii=False).encode())


def edit(path: Path, changes: Mapping[str, str | None]) -> None:
    """Set the project's own config keys, or remove those whose value is None. Comments and quotes stay."""
    from ruamel.yaml import YAML
    from ruamel.yaml.reader import Reader

    encoding = str(Reader(path.read_bytes()).encoding)  # YAML may be in UTF-16
    original = path.read_bytes().decode(encoding)
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    document = yaml.load(path.read_text(encoding))
    config = document["config"]
    indent = 2 if config.fa.flow_style() else config.lc.col
    yaml.indent(mapping=indent, sequence=indent + 2, offset=indent)
    for name, value in changes.items():
        key = name if name in config else f"{NAME}:{name}"
        if value is not None:
            _set(config, key, value)
        elif key in config:
            _remove(config, key)

    text = io.StringIO(newline="\r\n" if "\r\n" in original else "\n")
    text.write(BOM if original.startswith(BOM) else "")
    yaml.dump(document, text)
    write_atomically(path, text.getvalue().encode(encoding))


# ruamel.yaml attaches a comment to the value before it, even one on a line of its own, and drops it with that value.
# It keeps a key's comments in `ca.items[key]`: at index 1 those above the key, and at index 2 the one after its value.


def _set(config: Any, key: str, value: str) -> None:
    comment = _comment_after(config, key) if key in config else None
    if comment:
        comment.column = 0  # one space after the new value, however long the old one was
    config[key] = value
    config.ca.items.setdefault(key, [None] * 4)[2:] = [comment, None]


def _remove(config: Any, key: str) -> None:
    """The comments on the lines below the key move to the next key, or to the end of the config."""
    from ruamel.yaml import CommentToken
    from ruamel.yaml.error import CommentMark

    keys, comment = list(config), _comment_after(config, key)
    kept = config.ca.items.get(key, [None] * 4)[1] or []
    if comment and (below := comment.value.partition("\n")[2]):
        kept.append(CommentToken(below, CommentMark(0)))
    del config[key]
    if key != keys[-1]:
        comments = config.ca.items.setdefault(keys[keys.index(key) + 1], [None] * 4)
        comments[1] = kept + (comments[1] or [])
    else:
        config.ca.comment = config.ca.comment or [None, None]  # without this, ruamel.yaml writes no end comment
        config.ca.end = kept + config.ca.end


def _comment_after(config: Any, key: str) -> Any:
    """The comment that follows the key's value. After a list with an item on each line, the last item holds it."""
    value = config[key]
    if hasattr(value, "fa") and not value.fa.flow_style():
        return value.ca.items.get(len(value) - 1, [None])[0]
    return config.ca.items.get(key, [None] * 4)[2]


def drop_fresh_salt(stack: str) -> None:
    """From inside a Pulumi command, remove the `encryptionsalt` line that this very command wrote.

    The state keeps its own salt. One in a file with no secrets only ties everyone who shares it to one passphrase.
    It stays for a user who types the passphrase, whom Pulumi would otherwise ask to choose one every time.
    """
    import psutil

    if not os.environ.keys() & {"PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE"}:
        return
    with suppress(OSError, ValueError, StopIteration, UsageError, psutil.Error):
        path = Project.find().stack_file(stack)
        command = next(parent for parent in psutil.Process().parents() if parent.name() == "pulumi")
        text = path.read_bytes()
        if path.stat().st_mtime >= command.create_time() - 1 and b"secure:" not in text and _SALT.search(text):
            write_atomically(path, _SALT.sub(b"", text))
