"""The idle guard. One runs on every host, and together they order the release of machines that nobody uses.

A host that has been idle for long enough says so in the bucket, again and again. The first host that is not down
orders the release once every host has said so twice. The order takes effect a little later, and is withdrawn if work
starts before then. A host whose guard is silent may be at work, unless the host itself has left the network.
"""

from __future__ import annotations

import errno
import faulthandler
import json
import math
import pwd
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.host.google import RestBucket, metadata
from launcher.host.layout import FORMAT, LeaseKeys
from pulumi_tpu_stacks.guest import activity, settings
from pulumi_tpu_stacks.guest.system import attempt, path

TICK = 10.0  # seconds between looks
FRESH = 4 * TICK  # how long a host's word holds
NOTICE = 6 * TICK  # from an order until it takes effect
BUSY_BEAT = 6 * TICK  # between a busy host's reports, which show that its guard is alive
REBOOT = 300.0  # the shortest silence after which a host may be taken for dead
HUNG = 600.0  # a guard whose look takes this long ends, so that systemd starts it again
SUSTAINED = 60.0  # seconds of CPU use that count as work
CLOSED_PORT = 9


class Guard:
    def __init__(self, terms: settings.Idle, index: int, now: float, address: str | None = None) -> None:
        self.terms, self.index, self.address = terms, index, address
        self.bucket, self.keys = RestBucket(terms["store"]), LeaseKeys(terms["lease"])
        self.started = self.last_work = self.said_at = now
        self.said = ""  # unknown at first: a report from before a restart may still stand
        self.agreed: float | None = None  # since when all hosts have been saying that they are idle
        self.may_have_ordered = True

    def _report_key(self, index: int) -> str:
        return f"{self.keys.root}idle/host-{index}.json"

    def say(self, state: str, now: float) -> None:
        """`state` is busy, idle or down."""
        self.said = ""
        report = {"format": FORMAT, "at": now, "state": state, "address": self.address}
        self.bucket.write(self._report_key(self.index), json.dumps(report).encode())
        self.said, self.said_at = state, now

    def record_uptime(self, booted: float, now: float) -> None:
        """For `cost`, where no launcher saw the machines come or go."""
        slice_, worker = divmod(self.index, self.terms["hosts"] // self.terms.get("slices", 1))
        if worker < 2:  # so that one frozen host does not pass for the end
            where = {"slice": slice_, "place": self.terms.get("place", "")}
            uptime = json.dumps({"format": FORMAT, "since": booted, "at": now, **where})
            self.bucket.write(f"{self.keys.uptimes}{booted:.0f}-{self.index}.json", uptime.encode())

    def _report(self, index: int, now: float) -> dict[str, Any]:
        """A host's last word. One that crashed, froze or never came up could not say that it is down."""
        data = self.bucket.read(self._report_key(index))
        report: dict[str, Any] = json.loads(data) if data else {"at": self.started, "state": "busy"}
        is_silent = now - report["at"] > max(REBOOT, (self.terms["minutes"] or 0) * 60)
        if is_silent and report["state"] != "down" and (not data or _has_left(report.get("address"))):
            return {**report, "state": "down"}
        return report

    def step(self, now: float, working: bool) -> None:
        if working:
            self.last_work = now
        minutes = self.terms["minutes"]
        if not minutes or now - self.last_work < minutes * 60:
            self.agreed = None
            if self.said != "busy" or (minutes and now - self.said_at >= BUSY_BEAT):
                self.say("busy", now)
            self._withdraw(now)
            return
        self.say("idle", now)
        if all(self._report(index, now)["state"] == "down" for index in range(self.index)):
            self._decide(now)

    def _decide(self, now: float) -> None:
        with ThreadPoolExecutor(32) as pool:
            reports = pool.map(lambda index: self._report(index, now), range(self.terms["hosts"]))
            awake = [one for one in reports if one["state"] != "down"]
        if any(one["state"] != "idle" or now - one["at"] > FRESH for one in awake):
            self.agreed = None
            self._withdraw(now)
        elif self.agreed is None:
            self.agreed = now
        elif all(one["at"] > self.agreed for one in awake):
            self.may_have_ordered = True
            self.bucket.create(self.keys.order("idle"), json.dumps({"format": FORMAT, "at": now + NOTICE}).encode())

    def _withdraw(self, now: float) -> None:
        """An order that has taken effect stays: the release may have begun, and must not pass for a preemption."""
        if self.may_have_ordered:
            order = self.bucket.read(self.keys.order("idle"))
            if order and json.loads(order)["at"] > now:
                self.bucket.delete(self.keys.order("idle"))
            self.may_have_ordered = False


def _has_left(address: str | None) -> bool:
    """Whether nothing answers there. A kernel that is alive refuses a connection at once, however busy its host is.

    The port is not SSH's, where the host's defences could take these calls for an attack.
    """
    if address is None:
        return False
    try:
        socket.create_connection((address, CLOSED_PORT), timeout=3).close()
    except OSError as error:
        return isinstance(error, TimeoutError) or error.errno == errno.EHOSTUNREACH
    return False


def host_index(terms: settings.Idle) -> int:
    """Across all slices, as the launcher numbers the hosts."""
    slices = terms.get("slices", 1)
    if terms.get("by_name"):
        *_, slice_, number = metadata("instance/name").split("-")
        worker = int(number) - 1
    else:  # a TPU's instance-id is its node's name, which ends in its slice if there are several
        slice_ = metadata("instance/attributes/instance-id").rpartition("-")[2] if slices > 1 else "0"
        worker = int(metadata(f"instance/attributes/{settings.HOST}"))
    return int(slice_) * terms["hosts"] // slices + worker


def _own_address() -> str | None:
    with suppress(OSError):
        return metadata("instance/network-interfaces/0/ip")
    return None


def _work(user: str, since: float) -> str | None:
    """A sign of work, in words. A login that came and went between two looks leaves its mark on logind's folder."""
    try:
        account = pwd.getpwnam(user)
        home, uid = Path(account.pw_dir), account.pw_uid
    except KeyError:
        home, uid = Path("/home", user), None
    sessions = path("/run/systemd/sessions")
    try:
        logged_in = sessions.exists() and sessions.stat().st_mtime >= since
        return activity.work(path("/proc"), path(str(home)), uid) or ("a login" if logged_in else None)
    except OSError as error:
        return f"unknown ({error})"


def _is_going_down() -> bool:
    with suppress(OSError):
        if metadata("instance/preempted") == "TRUE":
            return True
    return attempt("systemctl", "is-system-running", timeout=5).stdout.strip() == "stopping"


def main() -> None:
    """A VM that stops says so, or its silence would keep the others of its stack running for ever."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    guard, looked = None, time.time()
    booted, cpu, logged, pause = looked, activity.Cpu(path("/proc")), "", TICK
    while True:
        faulthandler.dump_traceback_later(HUNG, exit=True)
        now = time.time()
        try:
            terms: settings.Idle = json.loads(metadata(f"instance/attributes/{settings.IDLE}"))
            if guard is None or guard.terms != terms:
                guard = Guard(terms, host_index(terms), now, _own_address())
            half_limit = (terms["minutes"] or math.inf) * 60 / 2  # even a very short limit gets two looks
            pause, computing = min(TICK, half_limit), cpu.is_sustained(now, min(SUSTAINED, half_limit))
            work = _work(terms["user"], looked) or ("sustained CPU use" if computing else None)
            if (line := f"Work on this host: {work or 'none'}") != logged:
                print(logged := line, flush=True)
            guard.step(now, work is not None)
            looked = now
            guard.record_uptime(booted, now)
        except Exception as error:  # a guard that started again would count the idle minutes from zero
            print(f"The idle check failed, and is tried again: {error!r}", flush=True)
        if signal.sigtimedwait([signal.SIGTERM], pause):
            if guard and _is_going_down():
                guard.say("down", time.time())
            return


if __name__ == "__main__":
    main()
