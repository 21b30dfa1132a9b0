"""Turns `[CONFIG] [key=value ...]` into a checked Config."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from training.config import Config, flatten
from training.errors import UserError
from training.storage import canonical, launcher_checkpoints

SHIPPED = Path(__file__).parent / "configs"
DEFAULTS = flatten(Config().model_dump())


def shipped() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def parse(arguments: Sequence[str]) -> Config:
    words = list(arguments)
    name = words.pop(0) if words and "=" not in words[0] else "demo"
    values = _read(SHIPPED / f"{name}.yaml" if name in shipped() else Path(name))
    for word in words:
        _override(values, word)
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(_explain(dict(problem)) for problem in error.errors())) from None
    config = _place_outputs(config, f"outputs/{Path(name).stem}")
    if config.export.dir:
        _protect_inputs(config)
    return config


def _place_outputs(config: Config, default: str) -> Config:
    """Settles the folders that a run writes to, so that no other module has to interpret them."""
    output = config.output_dir or os.environ.get("LAUNCHER_OUTPUT_DIR") or default
    if "://" in output:
        raise UserError(f"output_dir must be a local folder, not {output}. For a bucket, set checkpoint.dir.")
    output = _expand_home(output)
    checkpoints = config.checkpoint.dir or launcher_checkpoints() or f"{output}/checkpoints"
    export = config.export.dir
    if export and "://" not in export:
        export = str(Path(output, _expand_home(export)))
    return config.replace({"output_dir": output, "checkpoint.dir": checkpoints, "export.dir": export})


def _expand_home(path: str) -> str:
    try:
        return str(Path(path).expanduser())
    except RuntimeError:
        raise UserError(f"{path} starts with the home of an unknown user. Write ~/ for your own.") from None


def _protect_inputs(config: Config) -> None:
    """An export replaces the model and tokenizer in its folder, which a resumed run would need as they were."""
    target = canonical(config.export.dir)
    inputs: dict[str, Sequence[str | None]] = {
        "pretrained": [config.pretrained],
        "data.tokenizer": [config.data.tokenizer],
        "data.train": config.data.train,
        "data.eval": config.data.eval,
    }
    for key, paths in inputs.items():
        if any(path and canonical(path) == target for path in paths):
            raise UserError(f"An export to {config.export.dir} would overwrite {key}. Choose another export.dir.")


class _Loader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, which would silently drop a whole section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_int(self, node: yaml.ScalarNode) -> int:
        """It would also take 010 for octal, where the command line's 010 is ten."""
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            values = yaml.load(file, _Loader)
    except OSError as error:
        raise UserError(
            f"Cannot read the config {path}: {error.strerror}. Give a YAML file or one of: {', '.join(shipped())}."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold settings such as `steps: 100`. See the examples in {SHIPPED}.")
    return values


def _override(values: dict[str, Any], word: str) -> None:
    key, equals, text = word.partition("=")
    if not equals or key.startswith("-"):
        raise UserError(f"Expected key=value, such as optimizer.lr=3e-4, but got: {word}")
    *sections, leaf = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[leaf] = _value(key, text)


def _value(key: str, text: str) -> Any:
    """Text stays text, in a list too, for the field's own type to convert. So a prompt may hold any character."""
    if text == "null":
        return None
    if not (text.startswith("[") and isinstance(DEFAULTS.get(key), tuple)):
        return text
    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise UserError(f"{key}: write a list as [a,b], with any glob in quotes, not {text}") from None


def _explain(problem: dict[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        if key in DEFAULTS:
            section, _, leaf = key.partition(".")
            return f"In a YAML file, write {key} as `{leaf}:`, indented under `{section}:`."
        known = list(DEFAULTS)
        same_leaf = [name for name in known if name.split(".")[-1] == key.split(".")[-1].lower()]
        sections = {name.split(".")[0] for name in known}
        close = same_leaf or difflib.get_close_matches(key.lower(), [*known, *sections], n=1)
        return f"Unknown setting {key}. " + (f"Did you mean {close[0]}?" if close else "--help lists them all.")
    if problem["type"] == "value_error":
        return f"{key or 'Config'}: {problem['ctx']['error']}."
    if problem["type"] == "model_type":
        return f"{key} is a section. Set one of its keys, which --help lists."
    return f"{key}: {problem['msg']}, but got {problem['input']!r}."


def reference() -> list[tuple[str, str, str]]:
    """The name, default and meaning of every setting."""
    rows = []
    for name, default in flatten(Config().model_dump(mode="json")).items():
        section, _, leaf = name.rpartition(".")
        owner = type(getattr(Config(), section)) if section else Config
        shown = yaml.safe_dump(default, default_flow_style=True, width=200).splitlines()[0]
        rows.append((name, shown, owner.model_fields[leaf].description or ""))
    return rows
