"""Where the user's project is, and where the Pulumi program and the stack files are in it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher.common.errors import UsageError
from launcher.common.naming import NAME
from launcher.google.access import PROJECT_VARIABLES
from launcher.host.layout import HIDDEN_FOLDER

SUBFOLDER = "tpu_stacks"  # holds our files in a project that has its own infra/, stacks/, training/ or Pulumi.yaml
OUTDATED = (
    "This project's infra/ is from an earlier release of tpu-stacks, and cannot run with this one. "
    "To replace it and keep the old copy, run: tpus init"
)
BUCKET_VARIABLE = "LAUNCHER_BUCKET"  # names a bucket with runs, on a computer that lacks the Pulumi state
PACKAGE = b"pulumi_tpu_stacks"


def _setting(folder: Path, key: str) -> str:
    """A top-level key of the folder's Pulumi.yaml, if any. It spares every command a YAML library's load time."""
    file = folder / "Pulumi.yaml"
    text = file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""
    found = re.search(rf"""^["']?{key}["']?[ \t]*:[ \t]*["']?([^\s"'#]+)""", text, re.MULTILINE)
    return found[1] if found else ""


def _uses_our_components(folder: Path) -> bool:
    """Whether the Pulumi program of the project in `folder` imports them."""
    main = folder / _setting(folder, "main")
    files = (main if main.is_dir() else main.parent).glob("*.py")
    return any(PACKAGE in file.read_bytes() for file in files)


@dataclass(frozen=True)
class Project:
    root: Path  # the user's folder, which `train` syncs
    pulumi_dir: Path  # holds Pulumi.yaml
    hides_folders: bool = False  # whether infra/ and stacks/ are in .tpu-stacks/, and not beside Pulumi.yaml
    name: str = NAME  # of the Pulumi project

    @classmethod
    def search(cls, start: Path | None = None) -> Self | None:
        """The nearest project at or above `start`, by default the working folder."""
        start, subfolders = (start or Path.cwd()).resolve(), (SUBFOLDER, HIDDEN_FOLDER)
        for folder in (start, *start.parents):
            if _setting(folder, "name") == NAME:
                root = folder.parent if folder.name in subfolders else folder
                return cls(root, folder, hides_folders=(folder / HIDDEN_FOLDER / "stacks").is_dir())
            for name in subfolders:
                if _setting(folder / name, "name") == NAME:
                    return cls(folder, folder / name)
            if (name := _setting(folder, "name")) and _uses_our_components(folder):
                return cls(folder, folder, name=name)
        return None

    @classmethod
    def find(cls, start: Path | None = None) -> Self:
        project = cls.search(start)
        if project is None:
            file = (start or Path.cwd()) / "Pulumi.yaml"
            if file.is_file() and not _setting(file.parent, "name"):
                raise UsageError(f"{file} names no project. Save it as UTF-8, with the unindented line: name: {NAME}")
            raise UsageError(
                f"No {NAME} project in {start or Path.cwd()} or above it. In your project's folder, run: tpus init"
            )
        return project

    @classmethod
    def for_runs(cls, start: Path | None = None) -> Self:
        """Runs are in the bucket, so where a variable leads to that, any folder does as the project."""
        if cls.search(start) or not any(map(os.environ.get, (BUCKET_VARIABLE, *PROJECT_VARIABLES))):
            return cls.find(start)
        folder = (start or Path.cwd()).resolve()
        return cls(folder, folder)

    @property
    def files_dir(self) -> Path:
        """The folder that holds infra/ and stacks/."""
        return self.pulumi_dir / HIDDEN_FOLDER if self.hides_folders else self.pulumi_dir

    @property
    def program_is_outdated(self) -> bool:
        """Whether infra/ is a whole copy of an earlier release's program, which imports modules that are gone."""
        file = self.files_dir / "infra/program.py"
        return file.is_file() and b"from launcher.values." in file.read_bytes()

    @property
    def has_own_program(self) -> bool:
        """Whether the user's own Pulumi program uses our components. The launcher never runs or destroys that."""
        return self.name != NAME

    def check_program(self) -> None:
        """Call this before the first change of any command that goes on to run `pulumi up` or `pulumi preview`."""
        if self.program_is_outdated:
            raise UsageError(OUTDATED)
        if self.has_own_program:
            raise UsageError(
                f"{self.name} is a Pulumi program of your own. Create its machines with: pulumi up -s STACK"
            )

    def stack_file(self, stack: str) -> Path:
        return self.files_dir / "stacks" / f"Pulumi.{stack.rpartition('/')[2]}.yaml"

    def stack_names(self) -> list[str]:
        """The stacks that have a config file."""
        return sorted(file.stem.removeprefix("Pulumi.") for file in self.files_dir.glob("stacks/Pulumi.*.yaml"))

    def pulumi_command(self, words: str) -> str:
        """A Pulumi command line as the user would type it in `root`."""
        return f"pulumi {words}" if self.pulumi_dir == self.root else f"pulumi -C {self.pulumi_dir.name} {words}"
