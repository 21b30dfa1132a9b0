"""The defaults that a project sets under `[tool.tpu-stacks]` in its pyproject.toml."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from launcher.common.errors import UsageError, suggestion
from launcher.common.naming import NAME
from launcher.options import values
from launcher.options.declared import OPTIONS, TYPES, StrPath, Variables, key_of

# The keys of other tools that the launcher reads, with their types. A table comes before its keys.
_READ_KEYS: dict[str, Any] = {
    "project": dict,
    "project.name": str,
    "project.dependencies": list[str],
    "project.dynamic": list[str],
    "project.optional-dependencies": dict,
    "build-system": dict,
    "build-system.build-backend": str,
    "tool.uv.default-groups": list[str] | Literal["all"],
    "tool.uv.index": list[dict[str, Any]],
    "tool.uv.workspace.members": list[str],
    "tool.uv.workspace.exclude": list[str],
}


def project_defaults(root: Path) -> dict[str, Any]:
    """The values by option name. A path counts from `root`, wherever the command is typed."""
    path, defaults = root / "pyproject.toml", {}
    table, where = _our_table(path), f"[tool.{NAME}] in {path}"
    if not isinstance(table, dict):
        raise UsageError(f"{where} is not a table. Fix that value.")
    names = {key_of(name): name for name, option in OPTIONS.items() if option.in_project}
    for key, value in table.items():
        if key not in names:
            if key in map(key_of, OPTIONS.keys() - names.values()):
                raise UsageError(f"{where} cannot set {key} for every run. Remove it, and pass --{key} when needed.")
            advice = suggestion(key.lower(), names) or f" The keys are: {', '.join(names)}."
            raise UsageError(f"{where} has an unknown key, {key}.{advice}")
        kind = TYPES[names[key]]
        if kind is Variables and isinstance(value, dict):
            as_written = read_toml(path, parse_float=str)["tool"][NAME][key]  # so that 3.10 does not become 3.1
            value = {name: str(each) if type(each) is int else each for name, each in as_written.items()}
        try:
            value = values.read(key, value, kind)
        except UsageError as error:
            raise UsageError(f"{where}: {error} Fix that value.") from error
        defaults[names[key]] = root / value if kind is StrPath else value
    return defaults


def read_toml(path: Path, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    if not path.is_file():
        return {}
    import tomllib

    try:
        document = tomllib.loads(path.read_text("utf-8-sig"), parse_float=parse_float)
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}. Fix it, then try again.") from error
    for key, kind in _READ_KEYS.items():
        _check_key(path, document, key, kind)
    return document


def _check_key(path: Path, document: dict[str, Any], key: str, kind: Any) -> None:
    *tables, name = key.split(".")
    for table in tables:
        document = inner if isinstance(inner := document.get(table), dict) else {}
    if name in document:
        try:
            values.typed(key, document[name], kind)
        except UsageError as error:
            raise UsageError(f"{path}: {error} Fix that value.") from error
    elif alike := [written for written in document if written.lower() == name]:
        raise UsageError(f"{path} has {'.'.join([*tables, alike[0]])}, which would be ignored. Spell it {key}.")


def _our_table(path: Path) -> Any:
    """A table that is only nearly ours is refused, as its settings would be ignored without a word."""
    document = read_toml(path)
    tools = document.get("tool", {})
    if not isinstance(tools, dict):
        raise UsageError(f"`tool` in {path} must be a table, as in [tool.{NAME}]. Fix that line.")
    tables = {name: f"[{name}]" for name in document}
    for outer, inner in document.items():
        if outer.lower() in ("tool", "tools") and isinstance(inner, dict):
            tables |= {name: f"[{outer}.{name}]" for name in inner if (outer, name) != ("tool", NAME)}
    for name, header in tables.items():
        if re.fullmatch(r"(tool\.)?(tpu[-_. ]?stacks?|tpus)", name.lower()):
            raise UsageError(f"{path} has {header}, which would be ignored. Spell it [tool.{NAME}].")
    return tools.get(NAME, {})
