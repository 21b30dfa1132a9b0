"""What a command needs from the project: its files, and the packages that it asks for."""

import hashlib
import posixpath
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from launcher.common.errors import UsageError
from launcher.common.naming import NAME
from launcher.common.progress import log
from launcher.history.events import Packages
from launcher.options.declared import MAX_SYNC_MB
from launcher.options.merge import Options
from launcher.options.pyproject import read_toml
from launcher.project import data, left_out, python_version, trainer, version
from launcher.project.package_list import PROJECT_FILES, PackageList, lists_behind, text_of
from launcher.project.root import Project
from launcher.project.tree import Tree, scan

_READ_BY_BUILDS = r"(?i)(req|depend|deps|constraint).*\.(txt|in)$"  # the lists that a setup.py may take in
INSTALLER_VARIABLES = ("UV_", "PIP_")  # the prefixes of those in --env that the installation gets too


@dataclass(frozen=True)
class Sources:
    command: tuple[str, ...]
    tree: Tree
    packages: Packages  # its platform is empty until `for_platform` sets it


def files(project: Project, options: Options) -> tuple[tuple[str, ...], Tree, str | None]:
    """The command, the files to send, and the built-in trainer's folder among them if the command runs it."""
    limit = (options.max_sync_mb or MAX_SYNC_MB) * 1e6
    root = options.sync or project.root
    data_paths = [each.path for each in data.named(options.data, root.resolve())]
    tree = scan(root, limit, without=data_paths)
    if link := next((each for path in data_paths for each in tree.entries if path.startswith(f"{each}/")), None):
        raise UsageError(f"--data names a path below {link}, which is a link or a file. Give it {link} itself.")
    command = options.words or ("python", "-m", trainer.default_module(project, tree.root))
    trainer_folder = trainer.add_to(tree, project, command, limit)
    version.add_to(tree)
    left_out.warn(tree, [*options.words, *options.setup], data_paths)
    return command, tree, trainer_folder


def gather(project: Project, options: Options, prefer_own_list: bool = False) -> Sources:
    """`prefer_own_list` is for when no command is about to run: the user's packages then matter more than ours."""
    command, tree, trainer_folder = files(project, options)
    own = PackageList(tree)
    source, pip = own.source, options.pip
    has_own_list = source and own.settings.get("project", {}).get("name") != NAME
    keeps_own_list = prefer_own_list and has_own_list and not options.words
    if trainer_folder and not keeps_own_list and f"{trainer_folder}/requirements.txt" in tree.entries:
        source, own = f"{trainer_folder}/requirements.txt", PackageList(replace(tree, entries={}))
    elif not pip:
        own.check_readable()
    extras, lists = options.extras if "/" not in source else (), lists_behind(tree, source, pip)
    own.check_extras(extras)
    own_lists = [path for path in lists if path in own.tree.entries]
    own.check_lists(own_lists)
    own.check_paths(own_lists, pip)
    if "/" not in source or pip:  # any of these can change what the list resolves to
        inputs = [path for path in tree.entries if posixpath.basename(path) in PROJECT_FILES or path.endswith(".whl")]
        inputs += [path for path in tree.entries if source in PROJECT_FILES and re.search(_READ_BY_BUILDS, path)]
    else:
        inputs = []
    key = _digest([(path, tree.entries[path].token.split()[-1]) for path in sorted({*lists, *inputs})])
    jax, file = options.jax is not False, Path(tree.entries[source].source) if source else None
    versions = [options.python] if options.python else _pythons(tree, source)
    logins = PackageList(tree).logins(lists, pip, {*options.secrets, *options.env})
    passed_on = [name for name in options.env if name.startswith(INSTALLER_VARIABLES) or f"{{{name}}}" in str(logins)]
    packages = Packages(
        python=python_version.choose(versions, tree.root, file, pip, jax, key),
        platform="",
        source=source,
        pip=pip,
        jax=jax,
        key=key,
        editable=own.editable(extras),
        members=own.unbuilt_members(),
        extras=extras,
        groups=own.groups(options.groups) if "/" not in source else (),
        apt=options.apt,
        logins=logins,
        env={name: options.env[name] for name in passed_on},
    )
    return Sources(command, tree, packages)


def for_platform(packages: Packages, platform: str) -> Packages:
    if packages.platform == platform:
        return packages
    packages = msgspec.structs.replace(packages, platform=platform)
    return msgspec.structs.replace(packages, key=_digest(packages))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _pinned_python(text: str) -> str | None:
    """The minor version in a `.python-version`, as pyenv, uv or `python --version` write it."""
    text = re.sub(r"#.*", "", text).strip()
    if found := re.search(r"""^\s*["']?(?:c?python[-@ ]?|v|==)?(3\.\d+)(\S*)""", text, re.MULTILINE | re.IGNORECASE):
        if re.match(r"[.\d]*(t|\+freethreaded)", found[2]):
            log.warning("Hosts get the usual Python %s, and not the free-threaded one in .python-version.", found[1])
        return found[1]
    if text:
        log.warning("Ignoring .python-version, since %r is not a version such as 3.12. Use --python.", text[:60])
    return None


def _pythons(tree: Tree, source: str) -> list[str]:
    """`.python-version`, else those of the launcher's own version and the ones before it that the project allows."""
    versions = python_version.candidates()
    if "/" in source:  # the built-in trainer's list
        return versions
    if ".python-version" in tree.entries and (pinned := _pinned_python(text_of(tree, ".python-version"))):
        return [pinned]
    required = read_toml(tree.root / "pyproject.toml").get("project", {}).get("requires-python")
    if not required:
        return versions
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        allowed = SpecifierSet(required)
        return [each for each in versions if f"{each}.{sys.version_info.micro}" in allowed] or [required]
    except (InvalidSpecifier, TypeError) as error:
        raise UsageError(
            f"requires-python in {tree.root / 'pyproject.toml'} is not valid. Write it as >=3.12."
        ) from error
