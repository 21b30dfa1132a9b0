"""Turning a project's package list into exact files. One host does it, as the answer depends on the platform."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from .errors import HostError
from .layout import FORMAT
from .logins import logged_in, without_logins, without_values
from .uv import uv

# For each platform: JAX's extra, a pattern for such extras, and a pattern for the package that they bring.
JAX_EXTRAS = {"tpu": ("tpu", "tpu", "libtpu"), "gpu": ("cuda12", "cuda", r"jax-cuda\d+-plugin")}
OTHER_FRAMEWORKS = {"torch", "tensorflow"}
LARGEST_LIST = 10 << 20  # bytes; a larger text file is data
_PIN = re.compile(r'^name = "(.+)"\nversion = "(.+)"', re.M)


def _pins(pylock: str) -> dict[str, str]:
    return dict(_PIN.findall(pylock))


def _for_hosts(text: str, platform: str) -> str:
    """`jax[cuda12]` on a TPU, or `jax[tpu]` on a laptop, becomes plain `jax`. Passwords travel apart from URLs."""
    foreign = "|".join(pattern for name, (_, pattern, _) in JAX_EXTRAS.items() if name != platform)
    return without_logins(re.sub(rf"(?i)\bjax\s*\[[^\]]*(?:{foreign})[^\]]*\]", "jax", text))


def _rewrite(file: Path, platform: str) -> None:
    """In place of a link too, whose target may be outside the scratch copy. Latin-1 leaves other bytes as they are."""
    text = file.read_bytes().decode("latin-1")
    if (new := _for_hosts(text, platform)) != text:
        file.unlink()
        file.write_bytes(new.encode("latin-1"))


def _other_tools_lock(project: Path) -> str | None:
    """The versions in Poetry's or PDM's lock, as a pylock.toml."""
    files = [file for name in ("poetry.lock", "pdm.lock") for file in project.glob(name)]
    pins = [found[0] for file in files for found in _PIN.finditer(file.read_text("utf-8", "replace"))]
    return "\n[[packages]]\n".join(['lock-version = "1.0"\ncreated-by = "uv"', *pins]) if pins else None


def resolve(request: dict[str, Any], project: Path, preferred: str | None, secrets: dict[str, bytes]) -> dict[str, Any]:
    """The lock for `request`. `project` is a scratch copy of the code. Versions in `preferred` are kept if they fit."""
    with logged_in(request, secrets) as variables:
        python, pylock = _compile(request, project, preferred, partial(uv, cwd=project, env=variables))
    pins, (pylock, local, editable) = _pins(pylock), _split_local(without_values(pylock, secrets), project)
    more = {"editable": editable, "logins": request.get("logins"), "env": request.get("env")}
    lock = {"format": FORMAT, "python": python, "pins": pins, "local": local, "pylock": pylock}
    return {**lock, **{name: value for name, value in more.items() if value}}


def _compile(request: dict[str, Any], project: Path, preferred: str | None, run: Callable[..., str]) -> tuple[str, str]:
    """The version of Python, and the pylock.toml."""
    probe, extra, output = project / ".tpus-python", project / "tpus-extra.txt", project / "pylock.tpus.toml"
    platform, source, editable = request["platform"], request["source"], request.get("editable", ())
    run(f"provide Python {request['python']}", "venv", "--no-project", "--python", request["python"], probe)
    found = re.search(r"^version_info = (\d+\.\d+)", (probe / "pyvenv.cfg").read_text(), re.M)
    if not found:
        raise HostError("uv did not say which Python it chose")
    python, locked = f"--python={probe / 'bin/python'}", project / "tpus-locked.txt"
    extras = [f"--extra={name}" for name in request.get("extras", ())]
    groups = [f"--group={name}" for name in request.get("groups", ())]
    if source == "uv.lock":
        export = ["export", "--all-packages", "--no-default-groups", "--no-hashes", "--no-emit-local", python]
        locked.write_text(run("read uv.lock", *export, *extras, *groups))
        source = "pyproject.toml"
    elif source == "pyproject.toml":
        preferred = preferred or _other_tools_lock(project)
    locked.touch()
    lists = [*project.rglob("*.txt"), *project.rglob("*.in")] if request.get("logins") else []
    for file in [*lists, *([project / source] if source else [])]:
        if file.is_file() and (file.stat().st_size < LARGEST_LIST):
            _rewrite(file, platform)
    listed = request.get("members") or ([project / source, *extras] if source and not editable else [])
    inputs = [*listed, extra, *groups, "--constraint", locked]
    if preferred:
        output.write_text(preferred)

    def compile_with(*more: str) -> dict[str, str]:
        own = [f"-e {path}" for path in editable]
        extra.write_text("\n".join([*own, *(_for_hosts(line, platform) for line in request["pip"]), *more]), "utf-8")
        run("resolve the packages", "pip", "compile", "--no-header", python, "--output-file", output, *inputs)
        return _pins(output.read_text())

    pins = compile_with()
    if "jax" not in pins and request["jax"] and not OTHER_FRAMEWORKS & pins.keys():
        pins = compile_with("jax")
    if "jax" in pins and platform in JAX_EXTRAS:
        name, _, package = JAX_EXTRAS[platform]
        if not any(re.fullmatch(package, pinned) for pinned in pins):
            compile_with(f"jax[{name}]=={pins['jax']}")
    return found[1], output.read_text()


def _split_local(pylock: str, project: Path) -> tuple[str, list[str], list[str]]:
    """Take out the packages that lie in the project, plain and editable. They change with the code, so each run
    installs its own."""
    head, *packages = re.split(r"^(?=\[\[packages\]\])", pylock, flags=re.M)
    kept, local, editable = [re.sub(r"^requires-python.*\n", "", head, flags=re.M)], list[str](), list[str]()
    for package in packages:
        quoted = re.search(r'\bpath = ("(?:[^"\\]|\\.)*")', package)
        files = [unquote(url) for url in re.findall(r'\burl = "file://([^"]*)"', package)]  # any wheels come last
        path = (project / (json.loads(quoted[1]) if quoted else files[-1])).resolve() if quoted or files else None
        if path and path.is_relative_to(project.resolve()) and "\nvcs = " not in package:
            (editable if "editable = true" in package else local).append(f"./{path.relative_to(project.resolve())}")
        else:
            kept.append(package.replace(quoted[1], json.dumps(str(path))) if quoted else package)
    if packages and len(kept) == 1:  # the format requires the key
        kept.append("packages = []\n")
    return "".join(kept), local, editable


def encode(lock: dict[str, Any]) -> tuple[str, bytes]:
    data = json.dumps(lock, indent=1, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32], data
