"""Serves a stand-in cloud until Ctrl-C, for trying things by hand: python -m tests.standins [FOLDER]

It prints what to type in another shell. Lines typed here are Python, with `cloud` in scope: cloud.preempt()
"""

import code
import shlex
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.standins.cloud import Cloud
from tests.support.rig import Rig

signal.signal(signal.SIGTERM, signal.default_int_handler)
with tempfile.TemporaryDirectory(prefix="stand-in-") as scratch, suppress(KeyboardInterrupt):
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch).resolve()
    with Cloud(folder / "cloud") as cloud, Rig(folder, cloud.env) as rig:
        for name, value in rig.own_env.items():
            print(f"export {name}={shlex.quote(value)}")
        print(f"cd {shlex.quote(str(rig.root))}", flush=True)
        cloud.keep_firing(5)
        console = code.InteractiveConsole({"cloud": cloud})
        for line in sys.stdin:
            console.push(line.rstrip("\n"))
        signal.pause()
