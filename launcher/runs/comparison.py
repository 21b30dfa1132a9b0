"""What differs between runs, beside their results."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.bucket.base import Bucket
from launcher.common.errors import UsageError
from launcher.common.phrases import command_line
from launcher.common.records import Value
from launcher.common.units import duration
from launcher.cost import wording
from launcher.cost.types import RunReport
from launcher.history.events import Bundle, Spec
from launcher.host.layout import bundle_key, packages_key
from launcher.host.text import unpack
from launcher.project.root import Project
from launcher.runs import report
from launcher.runs.session import find_run


class Difference(Value, frozen=True, kw_only=True):
    kind: str  # command, machines, variable, secret, data, setup, code, file or package
    name: str  # empty where the kind has only one
    values: tuple[str | None, ...]  # one for each run; None where it has no such thing


class Comparison(Value, frozen=True, kw_only=True):
    runs: tuple[RunReport, ...]
    differences: tuple[Difference, ...]
    notes: tuple[str, ...] = ()  # what could not be compared


def compare(project: Project, stack: str | None, names: Sequence[str]) -> Comparison:
    """A run that was resumed counts with its latest command, variables and code."""
    if len(names := list(dict.fromkeys(names))) < 2:
        raise UsageError("Name at least two different runs to compare. List runs with: tpus runs")
    reports, stored, notes = [], [], []
    for name in names:
        with find_run(project, stack, name) as session:
            reports.append(report.report(project, session.bucket, session.history))
            stored.append((session.bucket, session.history.spec))
    settings = [_settings(spec) for _, spec in stored]
    found = [each for kind in settings[0] for each in _differences(kind, [own[kind] for own in settings])]
    for kind, field, read in (("file", "bundle", _files), ("package", "lock", _pins)):
        if len({getattr(spec, field) for _, spec in stored}) == 1:
            continue
        contents = [read(bucket, spec) for bucket, spec in stored]
        if lacking := [name for name, each in zip(names, contents, strict=True) if each is None]:
            notes.append(f"The {kind}s were not compared, since the bucket lacks those of {', '.join(lacking)}.")
        else:
            found += _differences(kind, [each or {} for each in contents])
    return Comparison(runs=tuple(reports), differences=tuple(found), notes=tuple(notes))


def result_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    """A label, and then a cell for each run."""
    runs = comparison.runs
    return [
        ("state", *(wording.state(run) for run in runs)),
        ("step", *("-" if run.step is None else str(run.step) for run in runs)),
        ("loss", *(wording.loss(run.loss) for run in runs)),
        ("duration", *(duration(run.time.total) for run in runs)),
        ("cost", *map(wording.amount, runs)),
    ]


def difference_row(each: Difference) -> tuple[str, ...]:
    return f"{each.kind} {each.name}".strip(), *("-" if value is None else value or "''" for value in each.values)


def _differences(kind: str, each_run: Sequence[Mapping[str, str]]) -> list[Difference]:
    rows = {name: tuple(own.get(name) for own in each_run) for name in sorted(set().union(*each_run))}
    return [Difference(kind=kind, name=name, values=values) for name, values in rows.items() if len(set(values)) > 1]


def _text(packed: str) -> str:
    return unpack(packed).encode(errors="replace").decode()


def _settings(spec: Spec) -> dict[str, dict[str, str]]:
    return {
        "command": {"": command_line([_text(word) for word in spec.command])},
        "machines": {"": spec.cluster.accelerator},
        "variable": {name: _text(value) for name, value in spec.env.items()},
        "secret": {name: f"version {version}" if version else "used" for name, version in spec.secrets.items()},
        "data": {path: url for path, _, url in (each.partition("=") for each in spec.data)},
        "setup": {"": "; ".join(spec.setup)} if spec.setup else {},
        "code": {"commit": spec.commit} if spec.commit else {},
        "package": {"python": spec.packages.python} | {f"{name} (apt)": "installed" for name in spec.packages.apt},
    }


def _pins(bucket: Bucket, spec: Spec) -> dict[str, str] | None:
    stored = bucket.read_json(packages_key(spec.lock)) if spec.lock else None
    return stored and stored.get("pins", {})


def _files(bucket: Bucket, spec: Spec) -> dict[str, str] | None:
    """A short digest of each synced file, by its path."""
    with suppress(FileNotFoundError), TemporaryDirectory(prefix="tpu-stacks-") as scratch:
        return _digests(bucket, spec.bundle, Path(scratch, "archive"))
    return None


def _digests(bucket: Bucket, bundle: Bundle, archive: Path) -> dict[str, str]:
    import tarfile

    found: dict[str, str] = {}
    for is_patch, digest in enumerate(filter(None, [bundle.base, bundle.patch])):
        bucket.download(bundle_key(digest), archive)
        with archive.open("rb") as file:
            for name in json.loads(file.readline())["remove"] if is_patch else ():
                found.pop(_shown(name), None)
            with tarfile.open(fileobj=file, mode="r|gz") as tar:
                for member in (each for each in tar if not each.isdir()):
                    data = (member.isfile() and tar.extractfile(member)) or io.BytesIO(_shown(member.linkname).encode())
                    found[_shown(member.name)] = hashlib.sha256(data.read()).hexdigest()[:8]
    return found


def _shown(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
