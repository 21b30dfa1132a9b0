"""The command of the cloud watcher's Cloud Run job, which gets this file's text. The image has only Python and pip.

It fetches the launcher that wrote the first entry of the stack's queue, installs its locked packages, and becomes it.
All that it runs comes from the requests bucket, where jobs cannot write.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

METADATA = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
STORAGE = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
# Files count as memory in Cloud Run, so pip keeps no cache and writes no bytecode.
PIP = "-m pip install -q --no-cache-dir --no-compile --no-deps --require-hashes --only-binary=:all:"


def storage(path: str, body: bytes | None = None, **query: object) -> bytes:
    url = f"http://{METADATA}/computeMetadata/v1/instance/service-accounts/default/token"
    token = json.load(urlopen(Request(url, headers={"Metadata-Flavor": "Google"}), timeout=30))["access_token"]
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    answer: bytes = urlopen(Request(f"{STORAGE}/{path}?{urlencode(query)}", body, headers), timeout=60).read()
    return answer


def start(requests_bucket: str, data_bucket: str, owner: str) -> None:
    objects, started = f"storage/v1/b/{requests_bucket}/o", time.time()
    listed = json.loads(storage(objects, prefix=f"queues/{owner}/", maxResults=1)).get("items")
    if not listed:
        return
    code = json.loads(storage(f"{objects}/{quote(listed[0]['name'], safe='')}", alt="media"))["code"]
    folder = Path(tempfile.mkdtemp())
    zipfile.ZipFile(io.BytesIO(storage(f"{objects}/code%2F{code}.zip", alt="media"))).extractall(folder)
    lock = folder / "launcher/cloud_watcher/requirements.lock"
    argv = [sys.executable, *PIP.split(), f"--target={folder}/packages", f"--requirement={lock}"]
    if (installed := subprocess.run(argv, capture_output=True, text=True, timeout=300)).returncode:
        raise RuntimeError(f"pip could not install its packages: {installed.stderr.strip()[-600:]}")
    env = {"PYTHONPATH": f"{folder}:{folder}/packages", "LAUNCHER_HOME": f"{folder}/home"}
    argv = [sys.executable, "-BP", "-m", "launcher.cloud_watcher", data_bucket, owner, code, str(started)]
    os.execve(sys.executable, argv, os.environ | env)


def main(requests_bucket: str, data_bucket: str, owner: str) -> None:
    try:
        start(requests_bucket, data_bucket, owner)
    except Exception as error:  # the base's workflow passes this on to `status` and to the run's notifications
        report = json.dumps({"at": time.time(), "problem": str(error)}).encode()
        name = f"reports/{owner}/{os.environ['CLOUD_RUN_EXECUTION']}"
        storage(f"upload/storage/v1/b/{requests_bucket}/o", report, uploadType="media", name=name)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
