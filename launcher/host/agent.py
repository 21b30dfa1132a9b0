"""Answers the launcher's requests over one SSH channel.

A request is a line of JSON naming a method of `Agent`. A reply is a line that starts with `REPLY`, followed by
`size` bytes. While a request is being worked on, a bare `REPLY` line every few seconds shows that the host lives.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from contextlib import suppress

from .errors import HostError, Preempted
from .files import is_locked, read_json, try_lock, write_json
from .layout import HostPaths
from .wire import HEARTBEAT_EVERY, REPLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOCK_WAIT = 8.0  # seconds; a supervisor that will not be started takes a moment to leave
SETUP_WAIT = 600.0  # seconds for an earlier set-up, or an earlier attempt's save, to finish


class Agent:
    def __init__(self) -> None:
        self.paths = HostPaths()
        self.prepared: tuple[int, int] | None = None  # the pipes to and from a supervisor that waits

    def inspect(self, key: str = "", port: bool = False) -> dict[str, Any]:
        """The latest job, its run if it is running, the lock of the package request `key`, and a free port."""
        found: dict[str, Any] = {}
        if current := read_json(self.paths.current):
            found["latest"] = [current["run"], current["attempt"]]
            found["status"] = status = self.status(*found["latest"])
            if status and status["state"] in ("running", "saving"):
                found["run"] = current["run"]
        if key:
            from .packages import known_lock

            found["lock"] = known_lock(self.paths, key)
        if port:
            from .machine import free_port

            found["port"] = free_port()
        return found

    def _ready_to_install(self, request: dict[str, Any], vault: str, names: list[str]) -> dict[str, bytes]:
        """Returns the secrets' values. System packages come first, since a Python package may need them to build."""
        from . import machine, provision, secrets

        machine.wait_for_boot(request["platform"])
        provision.install_apt(request.get("apt", ()))
        return {name: secrets.fetch(vault, name)[1] for name in names}

    def resolve(
        self,
        store: str,
        request: dict[str, Any],
        bundle: dict[str, str],
        prefer: str | None,
        vault: str,
        secrets: list[str],
    ) -> str:
        from . import packages
        from .opening import open_bucket

        values = self._ready_to_install(request, vault, secrets)
        return packages.lock(open_bucket(store), self.paths, request, bundle, prefer, values)

    def install(self, store: str, lock: str, request: dict[str, Any], vault: str, secrets: list[str]) -> bool:
        from . import packages
        from .opening import open_bucket

        built = packages.install(open_bucket(store), self.paths, lock, self._ready_to_install(request, vault, secrets))
        write_json(self.paths.resolved / request["key"], lock)
        write_json(self.paths.last_setup, {"lock": lock, "platform": request["platform"]})
        return built

    def secret_versions(self, vault: str, names: list[str]) -> dict[str, str]:
        from .secrets import fetch

        return {name: fetch(vault, name)[0] for name in names}

    def _take_host(self, run: str | None = None) -> int:
        """Take the host's lock. A run waits for its own last attempt, and for a set-up whose launcher has gone."""
        started = time.monotonic()
        while (busy := try_lock(self.paths.busy)) is None:
            waited = time.monotonic() - started
            if waited > LOCK_WAIT:
                other = self.inspect().get("run")
                if run is None or other not in (None, run) or waited > SETUP_WAIT:
                    raise HostError(f"it is busy with run {other}" if other else "another launcher is using it")
            time.sleep(0.02 if waited < LOCK_WAIT else 0.5)
        if last := read_json(self.paths.current):
            status = read_json(self.paths.status(last["run"], last["attempt"])) or {}
            if status.get("state") != "exited":
                self._end_orphans(last["run"], last["attempt"], status.get("pid", 0))
        return busy

    def _end_orphans(self, run: str, attempt: int, pid: int) -> None:
        """Kill a job that has lost its supervisor, with any workers that have left its process group."""
        from . import processes

        if pid and is_locked(self.paths.job_lock):
            processes.signal_tree(pid, pid, signal.SIGKILL)
        processes.end_marked({"LAUNCHER_OUTPUT_DIR": str(self.paths.outputs(run)), "LAUNCHER_ATTEMPT": str(attempt)})

    def prepare(self, launch: dict[str, Any]) -> None:
        """Get ready to start the job, and hold the host for it."""
        from . import machine, preparation, supervisor
        from .job import Job

        self.cancel_start()
        self.inspect()  # marks a job that has lost its supervisor, before the lock makes it look supervised
        busy = self._take_host(launch["run"])
        try:
            machine.wait_for_boot(launch["platform"])
            self.save_cut_off(launch["run"])  # the run's folders are about to be replaced
            job = Job(launch)
            preparation.prepare(job)
            if machine.has_notice(launch["platform"]):
                raise Preempted("it is about to be preempted")
            machine.prepare_accelerator(launch["platform"])
            write_json(self.paths.last_setup, {"lock": job.spec["lock"], "platform": launch["platform"]})
        except BaseException:
            os.close(busy)
            raise
        self.job, self.prepared = job, supervisor.fork_waiting(job, busy)

    def cancel_start(self) -> None:
        for descriptor in self.prepared or ():
            os.close(descriptor)
        self.prepared = None

    def go(self) -> None:
        if not self.prepared:
            return  # the supervisor learns from the bucket instead
        with suppress(BrokenPipeError):
            os.write(self.prepared[0], b"!")
        answer = os.read(self.prepared[1], 4096)
        self.cancel_start()
        if answer != b"ok":
            raise HostError(answer.decode() or "the supervisor died before it started the job")
        from .housekeeping import tidy_later

        tidy_later(self.job)

    def status(self, run: str, attempt: int) -> dict[str, Any] | None:
        """None where this disk has no trace of the attempt."""
        supervised = is_locked(self.paths.busy)
        status = read_json(self.paths.status(run, attempt))
        if status and status["state"] in ("running", "saving"):
            current = read_json(self.paths.current) or {}
            is_current = (current.get("run"), current.get("attempt")) == (run, attempt)
            if not (is_current and (supervised or is_locked(self.paths.busy))):
                status["state"] = "lost"
                self._end_orphans(run, attempt, status["pid"] if is_current else 0)
                with suppress(OSError):
                    write_json(self.paths.status(run, attempt), status)
        if status and status["cause"] == "notice":
            from .machine import has_notice

            status["doomed"] = has_notice(read_json(self.paths.current)["platform"])
        return status and {**status, "now": time.time()}

    def stop(self, run: str, attempt: int, cause: str, grace: float) -> None:
        if self.paths.attempt(run, attempt).exists():
            write_json(self.paths.stop(run, attempt), {"cause": cause, "grace": grace})

    def log(self, run: str, attempt: int, offset: int, limit: int) -> tuple[int | None, bytes]:
        """The log's size (None if it is not here), and its bytes from `offset`."""
        try:
            with self.paths.log(run, attempt).open("rb") as file:
                file.seek(offset)
                data = file.read(limit)
                return os.fstat(file.fileno()).st_size, data
        except FileNotFoundError:
            return None, b""

    def save(self, run: str, attempt: int, patterns: list[str]) -> bool:
        """Bring the bucket up to date now. False if the attempt is not on this disk."""
        from . import artifacts
        from .job import stored_job

        job, status = stored_job(run, attempt), self.status(run, attempt)
        if not (job and status):
            (self.paths.unsaved / f"{run}.{attempt}").unlink(missing_ok=True)  # it never began, so it wrote nothing
            return False
        artifacts.save_now(job, status, patterns)
        return True

    def save_cut_off(self, run: str) -> None:
        """Save the attempts of this run that were cut off on this disk, as when its VM was stopped under them."""
        for marker in self.paths.unsaved.glob(f"{run}.*"):
            if (attempt := marker.name.removeprefix(f"{run}.")).isdecimal():
                with suppress(HostError):  # a file that cannot be read must not hold a recovery up
                    self.save(run, int(attempt), [])

    def call_function(self, function: str, arguments: str) -> str:
        """Call MODULE.FUNCTION of this package. The JSON is in a string, so that it can hold non-UTF-8 file names."""
        module, name = function.split(".")
        return json.dumps(getattr(__import__(module, globals(), level=1), name)(**json.loads(arguments)))

    def write_note(self, store: str, key: str, text: str) -> None:
        from .opening import open_bucket

        open_bucket(store).write(key, text.encode())

    def take_note(self, store: str, key: str) -> str | None:
        """Read and delete an object, as rotating checkpoints does."""
        from .opening import open_bucket

        data = open_bucket(store).read(key)
        open_bucket(store).delete(key)
        return None if data is None else data.decode()

    def bucket_permissions(self, store: str, wanted: list[str]) -> list[str]:
        from .google import RestBucket

        return RestBucket(store).permissions(wanted)

    def first_worker(self) -> str | None:
        """The address of worker 0 of this host's slice. Google lists the workers as NAME:ID:ADDRESS, or by name."""
        from .google import attribute

        return (attribute("worker-network-endpoints") or "").split(",")[0].split(":")[-1].strip() or None

    def probe(self, lock: str, platform: str, arguments: list[str], variables: dict[str, str]) -> dict[str, Any]:
        """Run the check behind `verify` in the lock's environment."""
        import subprocess
        from pathlib import Path

        from . import machine
        from .job import env_variables

        busy = self._take_host()
        try:
            machine.prepare_accelerator(platform)
            env = env_variables(self.paths, lock, platform) | variables
            argv = ["python", "-I", str(Path(__file__).with_name("probe.py")), *arguments]
            try:
                done = subprocess.run(argv, env=env, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
            except subprocess.TimeoutExpired:
                raise HostError("JAX did not finish within 5 minutes. Can the hosts reach each other?") from None
        finally:
            os.close(busy)
        if done.returncode:
            raise HostError("\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-8:]))
        return json.loads(done.stdout.splitlines()[-1])


def _send(data: bytes) -> None:
    while data:
        data = data[os.write(1, data) :]


def _answer(agent: Agent, request: dict[str, Any]) -> bytes:
    try:
        result = getattr(agent, request.pop("op"))(**request)
        value, payload = result if isinstance(result, tuple) else (result, b"")
        reply = {"value": value, "size": len(payload)}
    except (HostError, OSError) as error:
        reply, payload = {"error": str(error), "preempted": isinstance(error, Preempted)}, b""
    except Exception as error:
        reply, payload = {"error": f"{type(error).__name__}: {error}"}, b""
    return REPLY + json.dumps(reply).encode() + b"\n" + payload


def _load_for_launch() -> None:
    """Import what a launch needs, in the time that the launcher takes to send its next request."""
    import ctypes  # noqa: F401
    import hashlib  # noqa: F401

    from . import housekeeping, preparation, supervisor  # noqa: F401

    if not os.environ.get("LAUNCHER_LOCAL"):
        from . import google, mount  # noqa: F401


def serve() -> None:
    agent = Agent()
    signal.signal(signal.SIGALRM, lambda *_: _send(REPLY + b"\n"))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_REAL, HEARTBEAT_EVERY, HEARTBEAT_EVERY)
        request = json.loads(line)
        launch_follows = request["op"] == "inspect"
        answer = _answer(agent, request)
        signal.setitimer(signal.ITIMER_REAL, 0)
        _send(answer)
        if launch_follows:
            _load_for_launch()
    os._exit(0)  # a normal exit would spend about a tenth of a launch's time on freeing objects
