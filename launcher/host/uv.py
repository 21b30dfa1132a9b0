"""Running uv, which is installed on first use where the image lacks it."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from .errors import HostError
from .layout import HostPaths

VERSION = "0.14.0"
TIMEOUT = 1800  # seconds; CUDA packages are several gigabytes


def _program() -> str:
    own = HostPaths().root / "uv" / "bin"
    found = shutil.which("uv", path=f"{own}{os.pathsep}{os.environ['PATH']}")
    if found:
        return found
    with_pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", str(own.parent), f"uv=={VERSION}"]
    with_script = ["sh", "-c", f"curl -LsSf https://astral.sh/uv/{VERSION}/install.sh | sh"]
    for installer in (with_pip, with_script):
        env = {**os.environ, "UV_UNMANAGED_INSTALL": str(own)}
        done = subprocess.run(installer, env=env, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
        if (own / "uv").exists():
            return str(own / "uv")
    raise HostError(f"uv could not be installed. Can the host reach the internet?\n{_tail(done.stderr)}")


def _tail(output: bytes) -> str:
    return "\n".join(output.decode(errors="replace").strip().splitlines()[-15:])


def _explained(doing: str, said: bytes) -> str:
    """A failed build prints pages, with the package's name first and the cause somewhere in them."""
    text = said.decode(errors="replace")
    package = re.search(r"Failed to (?:download and )?build `([^`]+?)( @ [^`]*)?`", text)
    if not package:
        return f"uv could not {doing}:\n{_tail(said)}"
    lines = [line.strip() for line in text.splitlines()[1:]]
    causes = [line for line in lines if re.search(r"(?i)(error|exception)\w*:|^hint:", line)] or lines[-3:]
    shown = "".join(f"\n  {line[:300]}" for line in list(dict.fromkeys(causes))[:6])
    other_way = "choose a version or a --python for which it has a wheel"
    if "file://" in package[0]:
        other_way = "if the project is no package, set `package = false` under [tool.uv]"
    return f"{package[1]} failed to build:{shown}\nAdd what it lacks with --apt, or {other_way}."


def uv(doing: str, *arguments: str | Path, cwd: Path, env: Mapping[str, str] | None = None) -> str:
    """uv's output. `doing` completes the sentence 'uv could not ...', and `env` adds variables."""
    argv = [_program(), "--quiet", "--color=never", *map(str, arguments)]
    env = {**os.environ, "GIT_TERMINAL_PROMPT": "0", **(env or {})}
    try:
        done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, stdin=subprocess.DEVNULL, timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        raise HostError(f"uv could not {doing} within {TIMEOUT // 60} minutes") from None
    if done.returncode:
        raise HostError(_explained(doing, done.stderr))
    return done.stdout.decode()
