"""Which Pulumi state the user is logged in to, and which stack is selected.

Pulumi is asked for both. Starting it would double the time of a quick command, so each answer is cached until the
files in which Pulumi keeps that choice change. Those files are private to Pulumi: they are hashed, never parsed.
"""

import hashlib
import json
import os
import pwd
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from launcher.common.errors import UsageError
from launcher.common.home import cache
from launcher.common.naming import NAME
from launcher.host.bucket import Folder
from launcher.host.files import read_json, write_json
from launcher.project.root import Project
from launcher.pulumi.stack_file import read_yaml

LOCAL_LOGIN = "file://~"  # what `pulumi login --local` uses
PULUMI_CLOUD = "https://api.pulumi.com"
ID_FILE = "tpu-stacks.id"  # in a state folder


def user_home() -> Path:
    """What Pulumi means by ~: the account's home, whatever HOME says."""
    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return Path.home()


def _pulumi_home() -> Path:
    return Path(os.environ.get("PULUMI_HOME") or user_home() / ".pulumi")


def _cached(question: str, files: list[Path], ask: Callable[[], str | None]) -> str | None:
    """The result of `ask`, which is called again only when the content of the files has changed."""
    entry = cache("pulumi", hashlib.sha256(os.fsencode(question)).hexdigest())
    digests = {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    with suppress(OSError, ValueError):
        if (known := read_json(entry)) and known["digests"] == digests:
            return known["answer"]
    answer = ask()
    with suppress(OSError):
        write_json(entry, {"digests": digests, "answer": answer})
    return answer


def project_backend(project: Project) -> str | None:
    file = project.pulumi_dir / "Pulumi.yaml"
    if not file.is_file() or b"backend" not in file.read_bytes().lower():
        return None
    settings = read_yaml(file)
    backend = settings.get("backend") or {}
    is_misplaced = not backend and any(key.lower() in ("backend", "url") and settings[key] for key in settings)
    if is_misplaced or (backend and not (isinstance(backend, dict) and isinstance(backend.get("url"), str))):
        raise UsageError(f"In {file}, write `url: gs://BUCKET` indented under `backend:`, or remove both.")
    return backend.get("url")


def _login(project: Project) -> str | None:
    """The state that `pulumi login` chose."""
    credentials = Path(os.environ.get("PULUMI_CREDENTIALS_PATH") or _pulumi_home(), "credentials.json")
    return _cached("login", [credentials], lambda: _ask_for_login(project)) if credentials.exists() else None


def _ask_for_login(project: Project) -> str | None:
    from launcher.pulumi.engine import Engine
    from launcher.pulumi.errors import NotLoggedIn

    folder = project.pulumi_dir if project.pulumi_dir.is_dir() else project.root
    try:
        url: str = json.loads(Engine(folder, "").ask("whoami", "--json"))["url"]
    except NotLoggedIn:
        return None
    if url and not url.startswith(("https://", "http://")):
        return url
    # For Pulumi Cloud, the answer is the user's page at app.DOMAIN, and the state is at api.DOMAIN.
    scheme, found, page = url.partition("://app.")
    if not found:
        raise UsageError("Pulumi does not say which server you are logged in to. Put its URL in PULUMI_BACKEND_URL.")
    return f"{scheme}://api.{page.partition('/')[0]}"


def selected_stack(project: Project) -> str | None:
    """What `pulumi stack select` chose."""
    if name := os.environ.get("PULUMI_STACK"):
        return name
    workspaces = list(_pulumi_home().glob(f"workspaces/{project.name}-*"))
    if not workspaces:
        return None
    backend = Backend.of(project)
    # Pulumi keeps a selection for each spelling of the project's path, and the shell's may go through a link.
    spelled = Path(os.path.normpath(Path(os.environ.get("PWD", ""), os.path.relpath(project.pulumi_dir))))
    for folder in dict.fromkeys([spelled, project.pulumi_dir]):
        if folder.resolve() == project.pulumi_dir:
            question = f"selection in {folder} for {backend.url}"
            if name := _cached(question, workspaces, partial(_ask_for_selection, folder, backend)):
                return name
    return None


def _ask_for_selection(folder: Path, backend: "Backend") -> str | None:
    from launcher.pulumi.engine import Engine, PulumiFailed

    try:
        stacks = json.loads(Engine(folder, backend.absolute_url).ask("stack", "ls", "--json"))
    except PulumiFailed as error:
        raise UsageError(f"Could not tell which stack is selected. Choose with -s STACK. {error}") from error
    for stack in stacks:
        if stack.get("current"):  # Pulumi Cloud gives the full name only as the end of the URL of the stack's page
            return "/".join(stack["url"].split("/")[-3:]) if backend.is_service and "url" in stack else stack["name"]
    return None


@dataclass(frozen=True)
class Backend:
    url: str
    folder: Path | None  # where the state is, if on this computer
    logged_in: bool
    project: str = NAME  # the Pulumi project whose stacks are meant

    @classmethod
    def of(cls, project: Project) -> Self:
        chosen = (
            os.environ.get("PULUMI_BACKEND_URL")
            or project_backend(project)
            or _login(project)
            or (PULUMI_CLOUD if os.environ.get("PULUMI_ACCESS_TOKEN") else None)
        )
        url = chosen or LOCAL_LOGIN
        folder = None
        if url.startswith("file://"):
            path = url.removeprefix("file://").partition("?")[0]
            folder = (user_home() / path[2:] if path.partition("/")[0] == "~" else project.pulumi_dir / path).resolve()
        return cls(url, folder, bool(chosen), project.name)

    @property
    def absolute_url(self) -> str:
        """Names the same state from any working folder."""
        is_relative = self.folder is not None and not self.url.startswith(("file:///", "file://~"))
        return f"file://{self.folder}" if is_relative else self.url

    @property
    def is_service(self) -> bool:
        """Whether this is Pulumi Cloud, where stacks belong to organizations."""
        return self.url.startswith(("https://", "http://"))

    @property
    def id(self) -> str:
        """Identifies the state on any computer. A folder gets a random id, since everyone's own is called file://~."""
        if self.folder is None:
            return self.url.partition("?")[0].rstrip("/")
        files = Folder(str(self.folder / ".pulumi"))
        with suppress(OSError):
            if self.folder.is_dir() and files.read(ID_FILE) is None:
                files.create(ID_FILE, os.urandom(16).hex().encode())
        return (files.read(ID_FILE) or os.fsencode(self.folder)).decode(errors="replace").strip()

    def owner(self, stack: str, organization: str = "") -> str:
        """Eight characters, valid in names and labels, that tell this stack from teammates' of the same name."""
        parts = [self.id, organization if self.is_service else "", self.project, stack]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:8]
