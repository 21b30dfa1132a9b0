"""The options of one command: merged with the project's defaults or with a resumed run's, and checked."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from launcher.common.errors import UsageError, suggestion
from launcher.common.naming import SECRET_NAME, check_name
from launcher.host.text import unpack
from launcher.options import values
from launcher.options.declared import OPTIONS, TYPES, Command, Duration, Strings, Variables, flag_of, key_of
from launcher.options.pyproject import project_defaults

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CREDENTIAL = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|PAT|API_?KEY|WEBHOOK(_URL)?|PGPASSWORD"
    r"|(ACCESS|SECRET|PRIVATE|AUTH|KAGGLE|WANDB|OPENAI|HF)_KEY)(_\d+)?$"
)
_TOKENIZER_TOKEN = re.compile(r"(^|_)(BOS|EOS|EOT|PAD|UNK|SEP|CLS|MASK|START|END|STOP|PER|MAX|MIN|NEXT)_TOKEN$")


def _when_not_given(name: str) -> Any:
    if TYPES[name] in (Strings, Command):
        return ()
    if TYPES[name] is Variables:
        return {}
    return False if TYPES[name] is bool and not OPTIONS[name].in_project else None


_Fields: Any = msgspec.defstruct(
    "_Fields", [(name, Any, _when_not_given(name)) for name in OPTIONS], frozen=True, kw_only=True
)


class Options(_Fields):
    """An attribute for each option in `declared`, in the form that `values.read` gives.

    None, or an empty collection, leaves the choice to the project's defaults, or to the run that is resumed.
    """

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        return cls(**{name: values.read(name, each, TYPES[name]) for name, each in given.items() if each is not None})

    @property
    def words(self) -> tuple[str, ...]:
        """The command. A single word is a shell line."""
        return values.strings("command", self.command)

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS if getattr(self, name) != _when_not_given(name)}

    def only(self, group: type) -> Self:
        """Keep the command and the options of one class in `declared`. The rest get no project default either."""
        others = OPTIONS.keys() - {"command", *group.__annotations__}
        kept = {name: value for name, value in self.given().items() if name not in others}
        kept["unset"] = (*self.unset, *(name for name in others if OPTIONS[name].in_project))
        return type(self)(**kept)

    def stored_in(self, part: str) -> dict[str, Any]:
        """The fields that these options give to one part of a run's Spec, such as "policy"."""
        places = {OPTIONS[name].stored: value for name, value in self.given().items()}
        return {place.partition(".")[2]: value for place, value in places.items() if place.startswith(f"{part}.")}

    def unset_names(self) -> set[str]:
        """The options that --unset names, each by its key, its flag or its name in Python."""
        names = {key_of(name): name for name, option in OPTIONS.items() if option.in_project or option.stored}
        spellings = names | {flag_of(name).removeprefix("--"): name for name in names.values()}
        keys = [key_of(word).removeprefix("--") for word in self.unset]
        if any(key not in spellings for key in keys):
            raise UsageError(f"--unset takes one of: {', '.join(names)}.")
        return {spellings[key] for key in keys}

    def syncs_on_resume(self) -> bool:
        return any(OPTIONS[name].resume_syncs for name in self.given().keys() | self.unset_names())


def from_keywords(command: tuple[str, ...], keywords: Mapping[str, Any], group: type) -> Options:
    """The options of an API call that takes those of `group`, a class in `declared`."""
    known = group.__annotations__
    if unknown := next((name for name in keywords if name not in known), None):
        raise UsageError(f"There is no option {unknown}.{suggestion(unknown, known) or ' Try: ' + ', '.join(known)}")
    return Options.read({"command": command, **keywords})


def with_defaults(options: Options, root: Path) -> Options:
    """The options of a new run of the project in `root`."""
    return _merged(options, project_defaults(root))


def inherited(options: Options, spec: object, root: Path) -> Options:
    """The options of a resumed run. The project's defaults supply only those that the run's Spec does not store."""
    kept = {name: value for name, value in project_defaults(root).items() if not OPTIONS[name].stored}
    for name, option in OPTIONS.items():
        if option.stored and not (option.resume_replaces and getattr(options, name)):
            kept[name] = _stored_value(spec, name)
    return _merged(options, kept)


def _stored_value(spec: object, name: str) -> Any:
    value: Any = spec
    for attribute in OPTIONS[name].stored.split("."):
        value = None if value is None else getattr(value, attribute)
    if TYPES[name] is Command:
        return tuple(map(unpack, value))
    if TYPES[name] is Variables:
        return {variable: unpack(text) for variable, text in value.items()}
    return tuple(value) if TYPES[name] is Strings else value


def _merged(options: Options, defaults: Mapping[str, Any]) -> Options:
    """Given lists and variables add to the defaults. Any other given value replaces its default."""
    unset = options.unset_names()
    merged = {name: option.default for name, option in OPTIONS.items() if option.default is not None}
    merged |= {name: value for name, value in defaults.items() if name not in unset}
    for name, value in options.given().items():
        if TYPES[name] is Strings:
            value = tuple(dict.fromkeys([*merged.get(name, ()), *value]))
        elif TYPES[name] is Variables:
            value = merged.get(name, {}) | value
        merged[name] = value
    return Options(**merged)


def check_passable(words: Sequence[str], env: Mapping[str, str]) -> None:
    """Refuse what no program can be started with."""
    if not all(map(_VARIABLE.fullmatch, env)):
        raise UsageError("A name in --env is not a variable's name. Use letters, digits and underscores.")
    if any("\0" in text for text in (*words, *env.values())):
        raise UsageError("The command or a variable holds a NUL byte, which no program can be given. Remove it.")


def check_patterns(patterns: Iterable[str]) -> None:
    for pattern in patterns:
        if pattern.startswith(("/", "~", "$")) or ".." in pattern.split("/"):
            raise UsageError(
                f"{pattern} is not a pattern inside the job's folders, and only those are kept. Have the job write to "
                "its working folder or $LAUNCHER_OUTPUT_DIR, and give a name in there, such as 'out/*'."
            )


def check_from_run(from_run: str | None, options: Options) -> None:
    if from_run and options != Options():
        raise UsageError("--from-run restores that run's packages exactly. Leave the other options out.")


def check(options: Options) -> Options:
    check_passable([*options.words, *options.setup, *options.data], options.env)
    for name in options.env:
        if name.startswith("LAUNCHER_"):
            raise UsageError(f"{name} is reserved for the launcher. Choose a name that does not start with LAUNCHER_.")
        if _CREDENTIAL.search(name.upper()) and not _TOKENIZER_TOKEN.search(name.upper()):
            raise UsageError(
                f"{name} looks like a credential, and --env values are stored with the run."
                f" Run `tpus secrets set {name}`, then pass --secret {name}."
            )
    notify = [name.replace("-", "_") for name in options.notify]  # no job gets these, so any id in Secret Manager does
    for flag, names in (("--secret", options.secrets), ("--notify", notify)):
        if not all(re.fullmatch(SECRET_NAME, name) for name in names):
            raise UsageError(
                f"{flag} takes the name of a secret, in letters, digits and _, not its value. "
                "Store one with: tpus secrets set NAME"
            )
    if any(re.search(r"://[^/\s@]*(:[^/\s@$]|[^/\s@$]{20})[^/\s@]*@", requirement) for requirement in options.pip):
        raise UsageError(
            "A URL in --pip holds a credential, and would be stored with the run. Write ${NAME}, and add --secret NAME."
        )
    if not all(re.fullmatch(r"[a-z0-9][-+.:a-z0-9]+(=[-+.:~\w]+)?", name) for name in options.apt):
        raise UsageError("--apt takes the name of one package, as in --apt ffmpeg. Repeat it for more.")
    if not all(re.fullmatch(r"[A-Za-z0-9][-.\w]*", name) for name in (*options.extras, *options.groups)):
        raise UsageError("--extra and --group each take one name. Repeat them for more.")
    if options.name and options.resume and options.name != options.resume:
        raise UsageError("--resume keeps the run's name. Leave --name out.")
    for run in (options.name, options.resume):
        if run is not None:
            check_name(run)
    if options.words and not options.words[0].strip():
        raise UsageError("The command is empty. Give one after --, or none for the built-in trainer.")
    check_patterns(options.collect)
    for name, value in options.given().items():
        if TYPES[name] is float and not 0 < value < math.inf:
            raise UsageError(f"{flag_of(name)} takes a number above 0.")
        if TYPES[name] in (int, Duration) and not value >= 0:  # written so, it also refuses NaN
            raise UsageError(f"{flag_of(name)} cannot be negative.")
    return options
