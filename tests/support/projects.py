"""Users' projects, for tests: files, repositories and wheels."""

import subprocess
import zipfile


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def git(root, *words):
    who = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgSign=false"
    subprocess.run(["git", *who, *words], cwd=root, check=True, capture_output=True)


def repository(root, files):
    """With all of `files` committed, ignored or not."""
    for words in (["init"], ["add", "--force", "."], ["commit", "-m", "first"]):
        git(write(root, files), *words)
    return root


def wheel(folder, version, name="tiny"):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        info = f"{name}-{version}.dist-info"
        archive.writestr(f"{name}.py", f"VERSION = {version}")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{info}/RECORD", "")
