"""Python environments on a host. Each is built once from a lock, and named after it."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from .bucket import Bucket
from .code import unpack
from .errors import HostError
from .files import DRAFT, locked, read_json, remove_tree, write_atomically
from .layout import HostPaths, packages_key

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

COMPLETE = "lock.json"  # written last
STARTUP = "_tpu_stacks_startup"  # the name of startup.py in an environment


def known_lock(paths: HostPaths, key: str) -> str | None:
    """The lock that this request was resolved to, while its environment is here."""
    digest = read_json(paths.resolved / key)
    return digest if digest and (paths.envs / digest / COMPLETE).exists() else None


def lock(
    bucket: Bucket,
    paths: HostPaths,
    request: dict[str, Any],
    bundle: dict[str, str],
    prefer: str | None,
    secrets: dict[str, bytes],
) -> str:
    """Resolve the request, store its lock in the bucket, and return the lock's digest."""
    from . import resolve

    scratch = paths.root / (DRAFT + os.urandom(8).hex())
    try:
        unpack(bucket, paths, bundle, scratch)
        preferred = prefer and bucket.read_json(packages_key(prefer))["pylock"]
        digest, data = resolve.encode(resolve.resolve(request, scratch, preferred, secrets))
    finally:
        remove_tree(scratch)
    bucket.create(packages_key(digest), data)
    return digest


def install(bucket: Bucket, paths: HostPaths, digest: str, secrets: dict[str, bytes]) -> bool:
    """Build the lock's environment unless it is there. Says whether it had to."""
    env = paths.envs / digest
    with locked(paths.store_lock):
        if is_new := not (env / COMPLETE).exists():
            data = bucket.read(packages_key(digest))
            if data is None:
                raise HostError(f"the package list {bucket.locate(packages_key(digest))} is missing")
            _build(env, json.loads(data), secrets)
            write_atomically(env / COMPLETE, data)
        env.touch()  # housekeeping goes by the time of last use
        _add_startup(env)
    return is_new


def _build(env: Path, wanted: dict[str, Any], secrets: dict[str, bytes]) -> None:
    import tempfile

    from .logins import expanded, logged_in
    from .uv import uv

    remove_tree(env)
    env.parent.mkdir(parents=True, exist_ok=True)
    with logged_in(wanted, secrets) as variables, tempfile.TemporaryDirectory() as private:
        python = wanted["python"]
        uv(f"provide Python {python}", "venv", "--no-project", "--python", python, env, cwd=env.parent, env=variables)

        def pip_install(doing: str, *what: str | Path, **more: str) -> None:
            """uv's cache comes first: it would fetch every wheel again from an index that sends no cache headers."""
            install = partial(
                uv, doing, "pip", "install", "--python", env / "bin/python", cwd=env, env=variables | more
            )
            try:
                install("--offline", "--no-build", *what)
            except HostError:
                install(*what)

        (pylock := Path(private, "pylock.toml")).write_text(expanded(wanted["pylock"], variables))
        pip_install("install the packages", "-r", pylock)
        with suppress(HostError):  # for a job that calls it, which would otherwise get the system's
            pip_install("install pip", "pip", UV_HTTP_RETRIES="0")


def _add_startup(env: Path) -> None:
    code = Path(__file__).with_name("startup.py").read_bytes()
    for folder in env.glob("lib/*/site-packages"):
        for name, data in ((f"{STARTUP}.py", code), (f"{STARTUP}.pth", f"import {STARTUP}\n".encode())):
            if not (folder / name).exists() or (folder / name).read_bytes() != data:
                write_atomically(folder / name, data)


def install_local(env: Path, work: Path, site: Path, secrets: dict[str, bytes]) -> None:
    """Install the lock's packages that lie in the project, such as the project itself, for one run."""
    remove_tree(site)
    wanted = read_json(env / COMPLETE)
    if local := [*wanted["local"], *(f"--editable={path}" for path in wanted.get("editable", ()))]:
        from .logins import logged_in
        from .uv import uv

        options: list[str | Path] = ["--no-deps", "--python", env / "bin/python", "--target", site]
        with logged_in(wanted, secrets) as variables:
            uv("install the project's own packages", "pip", "install", *options, *local, cwd=work, env=variables)
