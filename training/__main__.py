"""python -m training [CONFIG] [key=value ...]

CONFIG is a YAML file or a shipped config. A run resumes from its checkpoints by itself.
Exit status: 0 finished, 1 failed, 2 bad config or data, 143 saved and stopped on SIGTERM.
"""

import io
import os
import sys
import traceback
from typing import NoReturn

from training.errors import RunFailed, UserError, installed, within_memory


def run(words: list[str]) -> int:
    with installed():
        from training import arguments, hardware

    if {"-h", "--help"} & set(words):
        print(f"{__doc__}\nShipped configs: {', '.join(arguments.shipped())} (default: demo)\n")
        for name, default, meaning in arguments.reference():
            print(f"  {name}={default}\n      {meaning}")
        return 0
    config = arguments.parse(words)
    hardware.tune_for_cpu()

    with installed():
        from training.train import train  # JAX takes a second to import, which a typo should not wait for

    with within_memory():
        return 0 if train(config) else 143


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample must not fail a run whose locale is ASCII
    try:
        status = run(sys.argv[1:])
    except (UserError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        status = 2 if isinstance(error, UserError) else 1
        if hosts := sys.modules.get(f"{__package__}.hosts"):
            hosts.leave(patience=5)  # the other hosts have usually met the same error
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
        status = 1
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # an ordinary exit waits minutes for hosts that are stuck in a collective


if __name__ == "__main__":
    main()
