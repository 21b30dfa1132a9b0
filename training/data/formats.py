"""Streams the rows of a file, or of one piece of it, whatever its format and compression."""

import csv
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import PurePosixPath
from typing import IO, Any

from training.data.files import BUILT_IN, File, filesystem
from training.data.records import NOT_TEXT, Text
from training.errors import BadRecord, UserError

CHARACTERS = 1 << 16  # of a text file in one record
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
LARGEST_POINTER = 200  # bytes of the file that git leaves in place of data that is in Git LFS
JSON_LINES = (".jsonl", ".ndjson")
UNREADABLE = (".bin", ".npy", ".zip", ".tar", ".tgz", ".xlsx", ".tfrecord", ".pkl")
# A row's line or number, and its fields, its text, or what is wrong with it.
Rows = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class Piece:
    """One of `count` about equal pieces of a file, which processes can read side by side."""

    file: File
    number: int = 0
    count: int = 1

    @property
    def byte_range(self) -> tuple[int, int]:
        return self.file.size * self.number // self.count, self.file.size * (self.number + 1) // self.count

    def where(self, row: int) -> str:
        if _format(self.file.url)[0] in JSON_LINES:
            row += self._lines_before
        return f"{self.file.url}:{row}"

    @cached_property
    def _lines_before(self) -> int:
        """It takes reading the file from its start, so only an error message asks for it."""
        if not self.number:
            return 0
        fs, path = filesystem(self.file.url)
        with fs.open(path) as file:
            return sum(1 for _ in _lines(file, 0, self.byte_range[0]))


def can_be_cut(file: File) -> bool:
    ending, compression = _format(file.url)
    return ending in (*JSON_LINES, ".parquet") and not compression


def read(piece: Piece) -> Rows:
    url = piece.file.url
    if url == BUILT_IN:
        from pydoc_data.topics import topics

        yield from enumerate(map(Text, dict.fromkeys(topics.values())), 1)
        return
    ending, compression = _format(url)
    if ending in UNREADABLE:
        raise UserError(f"{url} is not a format that the trainer reads. Convert it to text, JSON Lines or Parquet.")
    fs, path = filesystem(url)
    try:
        if piece.file.size < LARGEST_POINTER and fs.cat_file(path).startswith(b"version https://git-lfs."):
            raise UserError(f"{url} is a Git LFS pointer, and not the data. Fetch that with: git lfs pull")
        with fs.open(path, compression=compression) as file:
            if ending in (".parquet", ".arrow"):
                yield from _table(file, ending, piece)
            elif piece.count > 1:
                yield from _json_lines(_lines(file, *piece.byte_range))
            else:
                yield from _text_format(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"), ending, url)
    except Exception as error:
        damaged = isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError)
        if damaged or type(error).__name__ in ("ZstdError", "ArrowInvalid"):  # their modules load only when needed
            raise UserError(f"Cannot read {url}: {error}. If it is damaged or cut short, copy it again.") from None
        raise


def _format(url: str) -> tuple[str, str | None]:
    """The ending that names the format, and the compression. A shard's number may follow either."""

    def ending(name: str) -> tuple[str, str]:
        path = PurePosixPath(re.sub(r"[-_.]\d+(-of-\d+)?$", "", name))
        return path.stem, path.suffix

    stem, last = ending(url.lower())
    return (ending(stem)[1], COMPRESSIONS[last]) if last in COMPRESSIONS else (last, None)


def _text_format(file: IO[str], ending: str, url: str) -> Rows:
    start = file.read(CHARACTERS)
    opening = start.lstrip()
    if ending in (".csv", ".tsv"):
        return _csv(chain(io.StringIO(start + file.readline()), file), url)
    if ending == ".json" and opening.startswith("["):
        return _json_array(start + file.read(), url)
    # A name such as `xaa` or `train.part1` says nothing, so the first line decides.
    if ending in (".json", *JSON_LINES) or (ending != ".txt" and re.match(r'\{ *"[^"\n]+":.*(\}\s*\n|$)', opening)):
        return _json_lines(chain(io.StringIO(start + file.readline()), file))
    return _text(start, file, url)


def _text(rest: str, file: IO[str], url: str) -> Rows:
    line, first = 1, True
    while rest:
        more = file.read(CHARACTERS)
        # Cut before the spaces that precede a word, which is where tokenizers split anyway.
        gap = re.match(r".*\S(?= +\S)", rest, re.DOTALL) if more else None
        cut = gap.end() if gap else len(rest)
        text, rest = rest[:cut], rest[cut:] + more
        _require_text(text, url, line)
        yield line, Text(text if rest else text.rstrip(), first, last=not rest)
        line, first = line + text.count("\n"), False


def _not_text(text: str) -> BadRecord | None:
    if not (bad := NOT_TEXT.search(text)):
        return None
    found = "a NUL" if bad[0] == "\0" else f"the byte {ord(bad[0]) & 0xFF:#x}"
    return BadRecord(f"this is not UTF-8 text, as it holds {found}. Save the file as UTF-8.")


def _require_text(text: str, url: str, line: int) -> None:
    if bad := NOT_TEXT.search(text):
        raise UserError(f"{url}:{line + text.count('\n', 0, bad.start())}: {_not_text(bad[0])}")


def _lines(file: IO[bytes], start: int, stop: int) -> Iterator[str]:
    """The lines that begin in this range of bytes."""
    position = file.seek(max(start - 1, 0))
    for line in io.TextIOWrapper(file, "utf-8", "surrogateescape", newline=""):
        if position >= stop:
            return
        if position >= start:
            yield line
        position += len(line.encode(errors="surrogateescape"))


def _json_lines(lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, _not_text(line) or json.loads(line.removeprefix("\ufeff"))
            except json.JSONDecodeError as error:
                advice = "Put one object on each line, or an array of them in a .json file."
                yield number, BadRecord(f"not JSON ({error.msg}, column {error.colno}). {advice}")
            except (ValueError, RecursionError):
                yield number, BadRecord("its JSON is nested too deeply, or has too long a number. Remove the record.")


def _json_array(text: str, url: str) -> Rows:
    _require_text(text, url, 1)
    try:
        return enumerate(json.loads(text), 1)
    except json.JSONDecodeError as error:
        raise UserError(f"{url}:{error.lineno}: not JSON ({error.msg}, column {error.colno}). Correct it.") from None


def _csv(lines: Iterator[str], url: str) -> Rows:
    before_header = re.compile(r"(sep=.)?[,;\t \n]*")  # Excel can name the separator in a first line
    skipped, header = next(((n, line) for n, line in enumerate(lines) if not before_header.fullmatch(line)), (0, ""))
    _require_text(header, url, skipped + 1)
    csv.field_size_limit(2**31 - 1)
    separator = max("\t,;" if ".tsv" in url.lower() else ",;\t", key=header.count)
    spaced = f"{separator} " in header  # otherwise a space after the separator belongs to the text
    reader = csv.reader(chain([header], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        names = [name.strip().lower() for name in next(reader, [])]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f"{url}:{line}: two columns are named {twice[0]!r}. Rename one.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if len(cells) == len(names) and "".join(cells).strip():
                yield line, _not_text("".join(cells)) or dict(zip(names, cells, strict=True))
            elif "".join(cells).strip():
                advice = f"The first line must name the columns, and a cell that holds {separator!r} needs quotes."
                yield line, BadRecord(f"it has {len(cells)} cells, but the header has {len(names)}. {advice}")
            line = skipped + reader.line_num + 1  # a cell may span lines
    except csv.Error as error:
        raise UserError(f"{url}:{line}: not CSV ({error}). Quote the cell, and double any quotes in it.") from None


def _table(file: IO[bytes], ending: str, piece: Piece) -> Rows:
    import pyarrow.ipc  # slow to import, and most runs never need it
    import pyarrow.parquet

    first = 0
    if ending == ".arrow":
        is_stream = file.read(6) != b"ARROW1"  # the `datasets` library saves streams
        file.seek(0)
        batches = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file).read_all().to_batches(256)
    else:
        table = pyarrow.parquet.ParquetFile(file)
        start, stop = (table.num_row_groups * n // piece.count for n in (piece.number, piece.number + 1))
        first = sum(table.metadata.row_group(group).num_rows for group in range(start))
        batches = (batch for group in range(start, stop) for batch in table.iter_batches(256, [group]))
    return enumerate((_without_nulls(row) for batch in batches for row in batch.to_pylist()), first + 1)


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all others in its column, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
