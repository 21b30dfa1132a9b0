"""Every command once, in the order of a researcher's day: from the command line, and then through the Python API."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.far_cloud import cloud_pod, in_series
from benchmarks.measure import Sample, print_table, seconds
from benchmarks.pod import ROUND_TRIP, Pod, local_pod

HOSTS = 4
JOB = """echo step 1 loss 2; echo result >"$LAUNCHER_OUTPUT_DIR/result"
cd "$LAUNCHER_CHECKPOINT_DIR"
[ "$LAUNCHER_HOST_INDEX" != 0 ] || { mkdir -p 1; echo 1 | tee 1/weights >1/commit_success.txt; }
exec sleep 600"""
# Prints the seconds that one call takes, once the API is loaded and has its stack.
CALL = """import sys, time
from launcher import Stack
import launcher.api
name, job, trainer, call = sys.argv[1:]
stack, here = Stack(name), {"sync": "code", "jax": False}
started = time.perf_counter()
exec(call)
print(time.perf_counter() - started, file=sys.stderr)
"""
HERE = "--sync code --no-jax"
# Resumes from its checkpoint, and lasts long enough to be preempted.
TRAINER = """cd "$LAUNCHER_CHECKPOINT_DIR"; step=${LAUNCHER_RESUME_STEP:-0}
while [ $((step += 1)) -le 4 ]; do
    echo "step $step | loss 1"; mkdir -p $step; echo 1 | tee $step/weights >$step/commit_success.txt; sleep 0.5
done
echo result >"$LAUNCHER_OUTPUT_DIR/result"
"""
UNTIL_READY = """import subprocess, sys
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as command:
    assert command.stdout.readline()
    command.terminate()
"""
# What runs the launcher, for the commands that need more than their words.
WRAPPERS = {
    "init": ("sh", "-c", 'mkdir ../new && cd ../new && exec "$@"', "sh"),
    "secrets": ("sh", "-c", 'echo value | "$@"', "sh"),
    "tunnel": (sys.executable, "-ISc", UNTIL_READY),
    "debug": (sys.executable, "-ISc", UNTIL_READY),
}


class Command(NamedTuple):
    line: str  # after `tpus`; the stack's -s is added
    call: str = ""  # the same through the API, if it has that
    only: str = ""  # local or cloud


DAY = [
    Command("init", only="local"),
    Command("catalog"),
    Command("preflight", "stack.preflight()"),
    Command("plan", "stack.plan()"),
    Command("up", "stack.up()"),
    Command("list"),
    Command("secrets set TOKEN", "stack.set_secret('TOKEN', 'value')"),
    Command("secrets list"),
    Command("secrets delete TOKEN --yes", "stack.delete_secret('TOKEN')"),
    Command(f"setup {HERE}", "stack.setup(**here)"),
    Command("verify --sync code", "stack.verify(sync='code')", "local"),
    Command("sync code", "stack.sync('code')"),
    Command("copy code/job.py :~/", "stack.upload('code/job.py', '~/')"),
    Command("exec -- true", "stack.exec('true')"),
    Command("ssh -- true"),
    Command("repl", "with stack.repl(): pass"),
    Command("tunnel 8888", "with stack.tunnel(8888): pass"),
    Command("debug -- python job.py"),
    Command("reset", "stack.reset()"),
    Command(f"train --detach --name first {HERE} -- JOB", "stack.train(job, detach=True, name='first', **here)"),
    Command(
        f"train --queue --name second {HERE} -- true",
        "stack.train('true', queue=True, name='second', **here)",
    ),
    Command("status", "stack.status()"),
    Command("health first", "stack.run('first').health()"),
    Command("logs first", "stack.run('first').logs()"),
    Command("watch first --once"),
    Command("kill second", "stack.run('second').kill()"),
    Command("checkpoints list first", "stack.run('first').checkpoints()"),
    Command("checkpoints download first --into saved", "stack.run('first').download_checkpoint(into='saved')"),
    Command(
        "checkpoints upload tuned saved/1",
        "launcher.Run('tuned', stack=name).upload_checkpoint('saved/1')",
    ),
    Command("kill first", "stack.run('first').kill()"),
    Command("collect first", "stack.run('first').collect()"),
    Command("runs", "stack.runs()"),
    Command("runs first", "stack.run('first').report()"),
    Command("cost", "stack.cost()"),
    Command("cost --storage", "stack.storage()"),
    Command("clean first --yes", "stack.clean('first')"),
    Command(f"train --name short {HERE} -- true", "stack.train('true', name='short', **here)"),
    Command("wait short", "stack.run('short').wait()"),
    Command(
        f"sweep --in-place -p n=1,2 {HERE} -- true {{n}}",
        "stack.sweep(['true', '{n}'], grid={'n': [1, 2]}, in_place=True, **here)",
    ),
    Command(f"rehearse {HERE} -- TRAINER", "assert stack.rehearse(trainer, **here).ok", "local"),
    Command("preempt", "stack.preempt()", "local"),
    Command("down", "stack.down()"),
    Command("up", "stack.up()"),
    Command("stop", "stack.stop()", "local"),
    Command("start", "stack.start()", "local"),
    Command("scale local --hosts 2", "stack.scale('local', hosts=2)", "local"),
    Command("scale v4-16", "stack.scale('v4-16')", "cloud"),
]


def _typed(pod: Pod, command: Command) -> Sample:
    words = [{"JOB": JOB, "TRAINER": TRAINER}.get(word, word) for word in command.line.split()]
    at = 2 if words[0] in ("secrets", "checkpoints") else 1
    stack = () if words[0] in ("init", "catalog") else ("-s", pod.stack)
    return pod.tpus(*words[:at], *stack, *words[at:], before=WRAPPERS.get(words[0], ()), every_stack=True)


def _called(pod: Pod, command: Command) -> float | None:
    if not command.call:
        return None
    return float(pod.run([sys.executable, "-c", CALL, pod.stack, JOB, TRAINER, command.call]).stderr.splitlines()[-1])


def _day[T](folder: Path, tree: Path, kind: str, step: Callable[[Pod, Command], T]) -> list[T | None]:
    with {"local": local_pod, "cloud": cloud_pod}[kind](folder / kind / step.__name__, HOSTS, tree) as pod:
        (code := pod.rig.root / "code").mkdir()
        (code / "job.py").touch()
        pod.relay.round_trip = ROUND_TRIP
        return [step(pod, command) if command.only in ("", kind) else None for command in DAY]


def commands(folder: Path, tree: Path) -> None:
    days = [_day(folder, tree, kind, step) for kind in ("local", "cloud") for step in (_typed, _called)]
    print_table(
        f"Every command, on {HOSTS} hosts with 40 ms",
        ["Command", "`local`", "Its API", "Stand-in cloud", "Its API", "Requests", "In series"],
        (
            [
                f"`{command.line.replace(f' {HERE}', '').partition(' -- ')[0]}`",
                *map(seconds, (local and local.seconds, local_api, cloud and cloud.seconds, cloud_api)),
                *((len(cloud.requests), in_series(cloud.requests)) if cloud else "--"),
            ]
            for command, local, local_api, cloud, cloud_api in zip(DAY, *days, strict=True)
        ),
    )
