"""Turning a project's package list into exact files. One host does it, as the answer depends on the platform."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from .errors import HostError
from .layout import FORMAT
from .uv import uv

# For each platform: JAX's extra, a pattern for such extras, and a pattern for the package that they bring.
JAX_EXTRAS = {"tpu": ("tpu", "tpu", "libtpu"), "gpu": ("cuda12", "cuda", r"jax-cuda\d+-plugin")}
OTHER_FRAMEWORKS = {"torch", "tensorflow"}


def _pins(pylock: str) -> dict[str, str]:
    return dict(re.findall(r'^name = "(.+)"\nversion = "(.+)"', pylock, re.M))


def _without_foreign_extras(text: bytes, platform: str) -> bytes:
    """`jax[cuda12]` on a TPU, or `jax[tpu]` on a laptop, becomes plain `jax`."""
    foreign = "|".join(pattern for name, (_, pattern, _) in JAX_EXTRAS.items() if name != platform)
    return re.sub(rb"(?i)\bjax\s*\[[^\]]*(?:" + foreign.encode() + rb")[^\]]*\]", b"jax", text)


def resolve(request: dict[str, Any], project: Path, preferred: str | None) -> dict[str, Any]:
    """The lock for `request`. `project` is a scratch copy of the code. Versions in `preferred` are kept if they fit."""
    probe, extra, output = project / ".tpus-python", project / "tpus-extra.txt", project / "pylock.tpus.toml"
    platform, source = request["platform"], request["source"]
    uv(f"provide Python {request['python']}", "venv", "--no-project", "--python", request["python"], probe, cwd=project)
    found = re.search(r"^version_info = (\d+\.\d+)", (probe / "pyvenv.cfg").read_text(), re.M)
    if not found:
        raise HostError("uv did not say which Python it chose")
    python = str(probe / "bin/python")
    inputs: list[str | Path] = [extra]
    if source == "uv.lock":
        locked = project / "tpus-locked.txt"
        export = ["export", "--no-dev", "--no-hashes", "--no-emit-local", "--python", python]
        locked.write_text(uv("read uv.lock", *export, cwd=project))
        inputs, source = [*inputs, "--constraint", locked], "pyproject.toml"
    if source:
        text = _without_foreign_extras((project / source).read_bytes(), platform)
        (project / source).unlink()
        (project / source).write_bytes(text)
        inputs.insert(0, project / source)
    if preferred:
        output.write_text(preferred)

    def compile_with(*more: str) -> dict[str, str]:
        extra.write_bytes(_without_foreign_extras("\n".join([*request["pip"], ""]).encode(), platform))
        with extra.open("a") as file:
            file.write("\n".join(more))
        options = ["--no-header", "--python", python, "--output-file", str(output)]
        uv("resolve the packages", "pip", "compile", *options, *inputs, cwd=project)
        return _pins(output.read_text())

    pins = compile_with()
    if "jax" not in pins and request["jax"] and not OTHER_FRAMEWORKS & pins.keys():
        pins = compile_with("jax")
    if "jax" in pins and platform in JAX_EXTRAS:
        name, _, package = JAX_EXTRAS[platform]
        if not any(re.fullmatch(package, pinned) for pinned in pins):
            pins = compile_with(f"jax[{name}]=={pins['jax']}")
    pylock, local = _split_local(output.read_text(), project)
    return {"format": FORMAT, "python": found[1], "pins": pins, "local": local, "pylock": pylock}


def _split_local(pylock: str, project: Path) -> tuple[str, list[str]]:
    """Take out the packages that lie in the project: they change with the code, so each run installs its own."""
    head, *packages = re.split(r"^(?=\[\[packages\]\])", pylock, flags=re.M)
    kept, local = [re.sub(r"^requires-python.*\n", "", head, flags=re.M)], []
    for package in packages:
        quoted = re.search(r'\bpath = ("(?:[^"\\]|\\.)*")', package)
        path = (project / json.loads(quoted[1])).resolve() if quoted else None
        if path and path.is_relative_to(project.resolve()):
            local.append(f"./{path.relative_to(project.resolve())}")
        else:
            kept.append(package.replace(quoted[1], json.dumps(str(path))) if quoted else package)
    if packages and len(kept) == 1:  # the format requires the key
        kept.append("packages = []\n")
    return "".join(kept), local


def encode(lock: dict[str, Any]) -> tuple[str, bytes]:
    data = json.dumps(lock, indent=1, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32], data
