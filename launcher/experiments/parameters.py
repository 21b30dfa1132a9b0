"""A sweep's parameter sets: reading them, and putting them into a command as text."""

import csv
import io
import itertools
import json
import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.common.errors import UsageError, suggestion
from launcher.host.shell import RESUME

Parameters = dict[str, str]
MOST_SETS = 1000
LARGEST_FILE = 4 << 20  # bytes
_NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,99}"
_PLACEHOLDER = rf"(?<!\$)\{{({_NAME})\}}"


def variable(name: str) -> str:
    """The variable that holds a parameter in the job's environment."""
    return "SWEEP_" + re.sub(r"\W", "_", name).upper()


def check_names(names: Sequence[str], where: str) -> None:
    for number, name in enumerate(names):
        if not re.fullmatch(_NAME, name):
            raise UsageError(
                f"{where}: {name[:60]!r} cannot name a parameter. Use letters, digits and _ . -, as in lr."
            )
        if variable(name) in map(variable, names[:number]):
            raise UsageError(f"{where}: the parameter {name} is given twice. Keep one.")


def axis(text: str) -> tuple[str, list[str]]:
    """From NAME=A,B,C. A value that holds a comma goes in double quotes."""
    name, _, listed = text.partition("=")
    try:
        values = [value.strip() for value in next(csv.reader([listed], skipinitialspace=True, strict=True), [])]
    except csv.Error:
        values = []
    if not (values and all(values)):
        raise UsageError(f"--param {text[:60]!r} is not a name with values. Write it as: --param lr=1e-3,3e-4")
    return name.strip(), values


def combine(sets: Sequence[Mapping[str, object]], axes: Sequence[tuple[str, Sequence[object]]]) -> list[Parameters]:
    """Each of the sets with every combination of the axes' values."""
    if not (sets or axes):
        raise UsageError("There are no parameters. Give --param lr=1e-3,3e-4, or --from FILE.")
    for name, values in axes:
        if isinstance(values, str | bytes) or not isinstance(values, Collection) or len(values) == 0:
            raise UsageError(f"The parameter {name} needs a list of one or more values.")
    count = max(1, len(sets)) * math.prod(len(values) for _, values in axes)
    if count > MOST_SETS:
        raise UsageError(f"That is {count:,} parameter sets, and a sweep takes {MOST_SETS:,}. Split it.")
    names = list(sets[0]) if sets else []
    for number, each in enumerate(sets, 1):
        if odd := sorted(each.keys() ^ set(names)):
            raise UsageError(f"Parameter sets 1 and {number} differ in having {odd[0]}. Give every set the same names.")
    names += [name for name, _ in axes]
    check_names(names, "The parameters")
    rows = [[each[name] for name in sets[0]] for each in sets] or [[]]
    grid = list(itertools.product(*(values for _, values in axes)))
    return [dict(zip(names, map(_text, (*row, *point)), strict=True)) for row in rows for point in grid]


def _text(value: object) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool | list | dict) else str(value)


def read_sets(path: Path) -> list[Parameters]:
    """JSON Lines, a JSON list, or a table with a header, whose cells are separated by commas, semicolons or tabs."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Give a CSV or JSON Lines file.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not text in UTF-8. Save it as CSV UTF-8, or as JSON Lines.") from error
    if "\0" in text:
        raise UsageError(f"{path} is not text in UTF-8, as it holds a NUL. Save it as CSV UTF-8, or as JSON Lines.")
    if len(text) > LARGEST_FILE:
        raise UsageError(f"{path} is over {LARGEST_FILE >> 20} MiB, the limit for parameter sets. Split it.")
    source, is_json = str(path), re.match(r"(\s*(#|//|```).*\n)*+\s*[{\[]", text)  # also below a comment, to name that
    sets = _read_json(text, source) if is_json else _read_table(text, source)
    if not sets:
        raise UsageError(f"{source} holds no parameter set. Give a header such as lr,batch and then a row per run.")
    return sets


def _read_json(text: str, source: str) -> list[Parameters]:
    """A number keeps its spelling, so that 1e-3 does not become 0.001."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(dict(pairs)) < len(pairs):
            raise UsageError(f"{source} has an object that gives a name twice. Keep one.")
        return dict(pairs)

    plain = json.JSONDecoder(object_pairs_hook=unique)
    spelled = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    sets, position, gap = [], 0, re.compile(r"\s*")
    while (position := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            (value, end), (words, _) = plain.raw_decode(text, position), spelled.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{source} is not valid JSON or JSON Lines: {error}. Fix that line.") from error
        for each, spelling in zip(value, words, strict=True) if isinstance(value, list) else [(value, words)]:
            if not (each and isinstance(each, dict)):
                line = text.count("\n", 0, position) + 1
                raise UsageError(f'{source}, line {line}: a parameter set is an object, such as {{"lr": 1e-3}}.')
            as_written = {name: word for name, word in spelling.items() if isinstance(word, str)}
            sets.append({name.strip(): _text(cell) for name, cell in (each | as_written).items()})
        position = end
    return sets


def _read_table(text: str, source: str) -> list[Parameters]:
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # Excel can name the separator in a first line
    header = next((line for line in text.splitlines() if re.search(r"\w", line)), "")
    delimiter = max(",;\t", key=header.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise UsageError(f"{source}, line {reader.line_num}: {error}. Fix its quotes.") from error
    if not rows:
        return []
    (first, names), *body = rows
    check_names([name for name in names if name], f"{source}, line {first}, which must be the header")
    sets, lines = [], text.split("\n")
    for line, cells in body:
        where, pairs = f"{source}, line {line}", list(itertools.zip_longest(names, cells, fillvalue=""))
        if cells[0].startswith("#") and lines[line - 1].lstrip().startswith("#"):
            raise UsageError(f"{where} starts with #, but a table has no comments. Remove it, or quote the value.")
        for name, cell in pairs:
            if cell and not name:
                raise UsageError(
                    f"{where}: {cell[:60]!r} has no name above it in line {first}, which must be the header."
                )
            if name and not cell:
                raise UsageError(f"{where}: {name} has no value. Give it one, or remove the line.")
            if re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", cell):
                raise UsageError(
                    f"{where}: is {cell} a number or a list? Write a number with a point and no comma, as in"
                    " 0.001 or 1000, and give a list in JSON Lines."
                )
        if cells == names:
            raise UsageError(f"{where} repeats the header. Remove it.")
        sets.append({name: cell for name, cell in pairs if name})
    return sets


def check_used(names: Sequence[str], words: Sequence[str], values: Sequence[str] = ()) -> None:
    """Every parameter must reach the command or the `values` of its variables, and every placeholder get a value.

    Otherwise runs that were meant to differ would all do the same work, at full price.
    """
    arguments, known = list(words), {variable(name) for name in (*names, RESUME.strip("{}"))}
    with suppress(ValueError):
        arguments = shlex.split(words[0]) if len(words) == 1 else arguments
    for argument in (*arguments, *values):
        if (found := re.fullmatch(rf"(?:[\w.-]+=)?{_PLACEHOLDER}", argument)) and variable(found[1]) not in known:
            advice = suggestion(found[1], names) or f" Add it, or write {{ {found[1]} }} if the braces are meant."
            raise UsageError(f"The command has {{{found[1]}}}, and there is no such parameter.{advice}")
    if unused := unused_names(names, [*words, *values]):
        raise UsageError(f"Nothing uses the parameter {unused[0]}. Put {{{unused[0]}}} in the command, or remove it.")


def unused_names(names: Sequence[str], texts: Sequence[str]) -> list[str]:
    used = {variable(found) for text in texts for found in re.findall(_PLACEHOLDER, text)}
    used.update(found for text in texts for found in re.findall(r"\bSWEEP_\w+", text))
    return [name for name in names if variable(name) not in used]


def environment(parameters: Mapping[str, str]) -> dict[str, str]:
    return {variable(name): value for name, value in parameters.items()}


def fill(text: str, parameters: Mapping[str, str]) -> str:
    """Braces that name no parameter stay as they are."""
    values = environment(parameters)
    return re.sub(_PLACEHOLDER, lambda found: values.get(variable(found[1]), found[0]), text)


def command(words: Sequence[str], parameters: Mapping[str, str]) -> tuple[str, ...]:
    """Where a shell will read the text, it gets the parameter's variable, so that no value is ever parsed as code."""
    if len(words) == 1:
        return (_shell_line(words[0], parameters),)
    in_shell = re.fullmatch(r"(.*/)?(ba|z|da)?sh", words[0]) and re.fullmatch(r"-[a-z]*c", words[1])
    return tuple((_shell_line if in_shell and i == 2 else fill)(word, parameters) for i, word in enumerate(words))


def _shell_line(line: str, parameters: Mapping[str, str]) -> str:
    known, quote = environment(parameters), ""

    def swap(found: re.Match[str]) -> str:
        nonlocal quote
        if found[1] and (name := variable(found[1])) in known:
            expansion = "${" + name + "}"
            return expansion if quote == '"' else f'{quote}"{expansion}"{quote}'  # single quotes close around it
        mark = found[0][-1] if quote == "'" else found[0]  # between single quotes, a backslash escapes nothing
        if mark in ("'", '"') and quote in ("", mark):
            quote = "" if quote else mark
        return found[0]

    return re.sub(rf"""{_PLACEHOLDER}|\\[\\'"]|['"]""", swap, line)
