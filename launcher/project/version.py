"""The version of a project that takes it from git's tags. Hosts get no .git, so it goes as in a source archive."""

import hashlib
import posixpath
import re
from contextlib import suppress

from launcher.common.errors import UsageError
from launcher.common.home import cache
from launcher.host.files import write_atomically
from launcher.options.pyproject import read_toml
from launcher.project import git
from launcher.project.package_list import text_of
from launcher.project.tree import Entry, Tree, file_token

_FROM_TAGS = r"setuptools[-_]scm|use_scm_version|hatch[-_]vcs|uv-dynamic-versioning|versioningit"


def add_to(tree: Tree) -> None:
    """A PKG-INFO beside each such project, which its build reads in place of the repository."""
    for path in [path for path in tree.entries if posixpath.basename(path) in ("pyproject.toml", "setup.py")]:
        folder = posixpath.dirname(path)
        info = posixpath.join(folder, "PKG-INFO")
        if info in tree.entries or not re.search(_FROM_TAGS, text_of(tree, path)):
            continue
        if described := git.described(tree.root / folder):
            name = "unknown"
            with suppress(UsageError):  # such as a template of one
                name = read_toml(tree.root / folder / "pyproject.toml").get("project", {}).get("name", name)
            data = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version_of(described)}\n".encode()
            digest = hashlib.sha256(data).hexdigest()[:32]
            write_atomically(file := cache("versions", digest), data)
            tree.entries[info] = Entry(str(file), len(data), file_token(0o644, digest))


def version_of(described: str) -> str:
    """The tag's, followed by any commits since as a local version."""
    found = re.search(r"(?:^|[-_/v])(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?).*?-(\d+)-(g[0-9a-f]+)$", described)
    if not found:
        return f"0+g{described.rpartition('-g')[2]}"
    return found[1] if found[2] == "0" else f"{found[1]}+{found[2]}.{found[3]}"
