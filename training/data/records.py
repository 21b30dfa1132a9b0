"""Streams text and JSON Lines files as records that know their file and line."""

import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import fsspec

from training.errors import UserError
from training.storage import locate

BUILT_IN = "python-docs"
PIECE = 1 << 16  # characters of a text file in one record
ROLES = ("system", "user", "assistant", "tool")
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes arrive as surrogates
OTHER_FORMATS = (".parquet", ".arrow", ".csv", ".tsv", ".bin", ".npy", ".zst", ".zip", ".tar")


@dataclass(frozen=True)
class Text:
    """A document, or one piece of a long one."""

    where: str
    text: str
    first: bool = True
    last: bool = True


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[dict[str, str]]


def find(patterns: Sequence[str]) -> dict[str, int]:
    """The size of each file that the patterns name, in an order that is the same on every host."""
    files: dict[str, int] = {}
    for pattern in patterns:
        if pattern == BUILT_IN:
            files[pattern] = 0
            continue
        fs, path = locate(pattern)
        if fs.isdir(path):
            found = {n: e for n, e in fs.find(path, detail=True).items() if "/." not in n.removeprefix(path)}
        else:
            found = {path: fs.info(path)} if fs.isfile(path) else fs.glob(path, detail=True)
        names = sorted(name for name in found if not name.endswith("/") and found[name]["type"] != "directory")
        if not names:
            raise UserError(f"No file matches {pattern}. A local file must be on every host, so sync it or use gs://.")
        files |= {("gs://" if pattern.startswith("gs://") else "") + name: found[name]["size"] for name in names}
    return files


def read(url: str, advance: Callable[[int], object]) -> Iterator[Text | Chat]:
    """The records of one file. `advance` is told how many more of its bytes have been read."""
    if url == BUILT_IN:
        from pydoc_data.topics import topics

        yield from (Text(BUILT_IN, text) for text in dict.fromkeys(topics.values()))
        return
    name = url.lower().removesuffix(".gz")
    if name.endswith(OTHER_FORMATS):
        raise UserError(f"{url} is not a format that the trainer reads. Convert it to text or JSON Lines (.jsonl).")
    parse = _json_lines if name.endswith((".jsonl", ".ndjson", ".json")) else _text
    fs, path = locate(url)
    packing = "gzip" if url.lower().endswith(".gz") else None
    opener = fsspec.core.OpenFile(fs, path, "rt", packing, encoding="utf-8-sig", errors="surrogateescape")
    try:
        with opener as file:
            done = 0
            for record in parse(file, url):
                yield record
                position = opener.fobjects[0].tell()
                advance(position - done)
                done = position
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {url}: {error}") from None


def _text(file: IO[str], url: str) -> Iterator[Text]:
    line, first, rest = 1, True, file.read(PIECE)
    while rest:
        more = file.read(PIECE)
        # Cut before the spaces that precede a word, which is where tokenizers split anyway.
        gap = re.match(r".*\S(?= +\S)", rest, re.DOTALL) if more else None
        cut = gap.end() if gap else len(rest)
        piece, rest = rest[:cut], rest[cut:] + more
        _check_text(piece, url, line)
        yield Text(f"{url}:{line}", piece if rest else piece.rstrip(), first, last=not rest)
        line, first = line + piece.count("\n"), False


def _check_text(text: str, url: str, line: int) -> None:
    if bad := NOT_TEXT.search(text):
        line += text.count("\n", 0, bad.start())
        found = "a NUL" if bad[0] == "\0" else f"the byte {ord(bad[0]) & 0xFF:#x}"
        raise UserError(f"{url}:{line}: this is not UTF-8 text, as it holds {found}. Save the file as UTF-8.")


def _json_lines(file: IO[str], url: str) -> Iterator[Text | Chat]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        _check_text(line, url, number)
        where = f"{url}:{number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{where}: not JSON ({error.msg}, column {error.colno}). Put one object on each line."
            ) from None
        fields = _fields(record)
        if ("text" in fields) == ("messages" in fields):
            raise UserError(f'{where}: expected an object with either "text" or "messages".')
        if "messages" in fields:
            yield _chat(fields, where)
        elif text := _string(fields["text"], where, '"text"'):
            yield Text(where, text)


def _chat(fields: dict[str, Any], where: str) -> Chat:
    if not isinstance(fields["messages"], list):
        raise UserError(f'{where}: "messages" must be a list of objects with "role" and "content".')
    messages = []
    for number, message in enumerate(map(_fields, fields["messages"]), 1):
        if fields.get("tools") or message.get("tool_calls") or message.get("weight", 1) != 1:
            raise UserError(f'{where}: "tools", "tool_calls" and "weight" are not supported. Remove them.')
        role = _string(message.get("role"), where, f'"role" of message {number}').strip().lower()
        if role not in ROLES:
            raise UserError(f"{where}: message {number} has the role {role!r}. Use one of: {', '.join(ROLES)}.")
        messages.append(
            {"role": role, "content": _string(message.get("content"), where, f'"content" of message {number}')}
        )
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise UserError(
            f"{where}: no assistant message follows a prompt, so there is nothing to learn. Remove the line."
        )
    return Chat(where, messages)


def _fields(value: Any) -> dict[str, Any]:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


def _string(value: Any, where: str, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{where}: {what} must be a string, but is {json.dumps(value)[:40]}.")
    if NOT_TEXT.search(value):
        raise UserError(f"{where}: {what} holds a NUL or half of a surrogate pair. Remove that escape.")
    return value
