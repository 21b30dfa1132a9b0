"""Earlier releases, taken from this repository's history. They run on the packages of the current environment."""

import io
import shutil
import subprocess
import tarfile

from tests.support.rig import CHECKOUT

RELEASE_0_2 = "a0d0b9a"
RELEASE_0_3 = "782662e"
RELEASE_0_4 = "a005307"
LAST_WITH_A_COPIED_PROGRAM = "5736286"


def check_out(commit, folder):
    paths = ["launcher", "infra", "stacks", "training", "Pulumi.yaml"]
    done = subprocess.run(["git", "archive", commit, *paths], cwd=CHECKOUT, capture_output=True)
    assert done.returncode == 0, f"Fetch the history with `git fetch --unshallow`: {done.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def use_program_of(release, project):
    shutil.rmtree(project / "infra")
    shutil.copytree(release / "infra", project / "infra")
    shutil.copy(release / "Pulumi.yaml", project)
