"""Brings each shipped stack up on the stand-in, and pipes its state to the validator named by the first argument.

TPU inputs, which that validator lacks, are checked by the stand-in against Google's own message types.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.standins.cloud import Cloud
from tests.support.rig import Rig

# Between them, these reach the resources and fields that no shipped stack uses.
VARIANTS = {
    "base": {"secrets": ["HF_TOKEN"], "githubRepository": "example/lab", "sshSourceRanges": ["203.0.113.0/24"]},
    "far-h100": {"accelerator": "h100x8", "maxHours": 2, "allowCrossRegion": True, "externalIps": False},
    "own-t4": {
        "accelerator": "t4x2",
        "base": "base-us-central1",
        "zones": ["us-central1-a"],
        "reserved": True,
        "disk": "data",
    },
    "pods": {"accelerator": ["tpu7x-16", "v6e-16"], "api": "compute", "slices": 2, "base": "base-us-central1"},
    "flex-v6e": {"accelerator": "v6e-8", "api": "compute", "flexStart": True, "base": "base-us-central1"},
    "flex-t4": {"accelerator": "t4", "hosts": 2, "flexStart": True, "base": "base-us-central1", "maxHours": 2},
    "own-v5p": {
        "accelerator": "v5p-16",
        "api": "compute",
        "spot": False,
        "base": "base-us-central1",
        "disk": "data",
        "externalIps": False,
    },
    "queued-v4": {"accelerator": "v4-8", "queued": True, "maxHours": 2},
}


def main(validator):
    failed = []
    with tempfile.TemporaryDirectory() as scratch, Cloud(Path(scratch, "cloud"), real_hosts=False) as cloud:
        rig = Rig(scratch, cloud.env)
        cloud.compute.add_disk("us-central1-a", "data")
        shipped = [file.stem.removeprefix("Pulumi.") for file in rig.root.glob("stacks/*.yaml")]
        shipped.remove("local")  # it has nothing in Google Cloud
        bases_first = sorted(shipped, key=lambda name: (not name.startswith("base"), name))
        for stack, changes in [*((name, {}) for name in bases_first), *VARIANTS.items()]:
            print(f"{stack} {changes or ''}", flush=True)
            if changes:
                rig.configure(stack, **changes)
            rig.up(stack)
            state = rig.pulumi("stack", "export", "-s", stack).stdout
            if subprocess.run([sys.executable, validator], input=state, text=True).returncode:
                failed.append(stack)
    return f"Refused: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "PULUMI_ACCESS_TOKEN"):
        os.environ.pop(name, None)
    sys.exit(main(sys.argv[1]))
