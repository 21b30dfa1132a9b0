"""The job under test: hosts in lockstep, which checkpoint together and record how they were started.

Its argument is a folder outside the hosts and the bucket. That serves as their network, holds the gates at which
the job waits for a fault, and keeps the evidence. Like many trainers, it exits 0 on SIGTERM, and has a worker in a
session of its own.
"""

import errno
import fcntl
import hashlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

STEPS, SAVE_EVERY = 12, 3


def share(state, step, host):
    return hashlib.sha256(f"{state} {step} {host}".encode()).hexdigest()


def advance(state, shares):
    return hashlib.sha256(" ".join([state, *shares]).encode()).hexdigest()


def unbroken(hosts):
    """The result of a run that nothing interrupts."""
    state = ""
    for step in range(1, STEPS + 1):
        state = advance(state, [share(state, step, host) for host in range(hosts)])
    return state


class Job:
    def __init__(self, stage):
        self.stage, env = stage, os.environ
        self.name = env["LAUNCHER_RUN"]
        self.host, self.hosts = int(env["LAUNCHER_HOST_INDEX"]), int(env["LAUNCHER_HOST_COUNT"])
        self.attempt, self.resumed = int(env["LAUNCHER_ATTEMPT"]), int(env.get("LAUNCHER_RESUME_STEP", 0))
        self.checkpoints, self.outputs = Path(env["LAUNCHER_CHECKPOINT_DIR"]), Path(env["LAUNCHER_OUTPUT_DIR"])

    def testify(self, kind, text):
        with (self.stage / kind).open("a") as file:
            file.write(f"{text}\n")

    def take_host(self):
        self.testify(f"starts-{self.name}", f"{self.attempt} {self.host}")
        lock = os.open(self.stage / f"host-{self.host}.lock", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.testify("wrongs", f"attempt {self.attempt} found another job alive on host {self.host}")
        subprocess.Popen(["sleep", "3600"], start_new_session=True, pass_fds=[lock])
        saved = max((int(path.parent.name) for path in self.checkpoints.glob("*/commit_success.txt")), default=0)
        if saved != self.resumed:
            self.testify("wrongs", f"attempt {self.attempt} resumed from step {self.resumed}, and not from {saved}")

    def gate(self, name):
        gate = self.stage / f"gate-{name}-{self.host}"
        if gate.exists():
            (self.stage / f"at-{name}").touch()
        while gate.exists():
            time.sleep(0.05)

    def gather(self, name, value=""):
        """Every host's value. Like a collective, it waits for ever for a host that has gone."""
        links = [self.stage / f"net-{self.name}-{self.attempt}-{name}-{host}" for host in range(self.hosts)]
        links[self.host].symlink_to(f"={value}")
        while not all(link.is_symlink() for link in links):
            time.sleep(0.03)
        return [str(link.readlink())[1:] for link in links]

    def bucket(self, step, name, text):
        """Retries, as a bucket's client does, unless the mount has died."""
        folder = self.checkpoints / str(step)
        while True:
            try:
                folder.mkdir(exist_ok=True)
                (folder / f"{name}.draft").write_text(text)
                return (folder / f"{name}.draft").replace(folder / name)
            except OSError as error:
                if error.errno == errno.ENOTCONN:
                    raise
                time.sleep(0.2)

    def save(self, step, state):
        self.gate(f"save{step}")
        self.bucket(step, f"shard-{self.host}", state)
        self.gather(f"saved{step}")
        if self.host == 0:
            self.bucket(step, "commit_success.txt", "done")

    def keep_best(self, step):
        """A file in the working folder is overwritten in place, slowly, and another takes its predecessor's place."""
        with Path(f"notes-{self.host}.bin").open("wb", buffering=0) as file:
            file.write(b"\0begun")
            self.gate(f"write{step}")
            file.write(b" and ended")
        for old in Path().glob(f"best-{self.host}-*"):
            old.unlink()
        Path(f"best-{self.host}-{step}").write_bytes(bytes([step]) * 100_000)

    def run(self):
        self.take_host()
        if (notes := Path(f"notes-{self.host}.bin")).exists() and notes.read_bytes() != b"\0begun and ended":
            self.testify("wrongs", f"attempt {self.attempt} on host {self.host} was given only {notes.read_bytes()}")
        state = (self.checkpoints / f"{self.resumed}/shard-{self.host}").read_text() if self.resumed else ""
        for step in range(self.resumed + 1, STEPS + 1):
            self.gate(f"step{step}")
            state = advance(state, self.gather(step, share(state, step, self.host)))
            (self.outputs / f"sample-{step % 4}").write_bytes(bytes(step << 15))
            self.keep_best(step)
            print(f"step {step}/{STEPS} | loss {1 / step:.3f}", flush=True)
            if step % SAVE_EVERY == 0 and step < STEPS:
                self.save(step, state)
        self.gate("end")
        (self.outputs / f"result-{self.host}").write_text(state)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        Job(Path(sys.argv[1])).run()
    except OSError as error:
        sys.exit(f"The job gave up: {error}")
