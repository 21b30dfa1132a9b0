"""The idle guard. One runs on every host, and together they order the release of machines that nobody uses.

A host that has been idle for long enough says so in the bucket, again and again. The first host that is not shut
down orders the release once every host has said so twice. Silence never counts as idleness. The order takes effect
a little later, and is withdrawn if work starts before then.
"""

from __future__ import annotations

import json
import pwd
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra.guest import activity, settings
from infra.guest.system import attempt, path
from launcher.host.google import RestBucket, metadata
from launcher.host.layout import FORMAT, LeaseKeys

TICK = 10.0  # seconds between looks
FRESH = 4 * TICK  # how long a host's word holds
NOTICE = 6 * TICK  # from an order until it takes effect


class Guard:
    def __init__(self, terms: settings.Idle, index: int, now: float) -> None:
        self.terms, self.index = terms, index
        self.bucket, self.keys = RestBucket(terms["store"]), LeaseKeys(terms["lease"])
        self.last_work = now
        self.said = ""  # unknown at first: a report from before a restart may still stand
        self.agreed: float | None = None  # since when all hosts have been saying that they are idle
        self.may_have_ordered = True

    def _report_key(self, index: int) -> str:
        return f"{self.keys.root}idle/host-{index}.json"

    def say(self, state: str, now: float) -> None:
        """`state` is busy, idle or down."""
        self.said = ""
        self.bucket.write(
            self._report_key(self.index), json.dumps({"format": FORMAT, "at": now, "state": state}).encode()
        )
        self.said = state

    def show_life(self, born: float, now: float) -> None:
        """For `cost`, where no launcher saw the machines come or go."""
        if self.index < 2:  # so that one frozen host does not pass for the end
            life = json.dumps({"format": FORMAT, "since": born, "at": now})
            self.bucket.write(f"{self.keys.lives}{born:.0f}-{self.index}.json", life.encode())

    def _report(self, index: int) -> dict[str, Any]:
        return json.loads(self.bucket.read(self._report_key(index)) or b'{"at": 0, "state": "busy"}')

    def step(self, now: float, working: bool) -> None:
        if working:
            self.last_work = now
        minutes = self.terms["minutes"]
        if not minutes or now - self.last_work < minutes * 60:
            self.agreed = None
            if self.said != "busy":
                self.say("busy", now)
            self._withdraw(now)
            return
        self.say("idle", now)
        if all(self._report(index)["state"] == "down" for index in range(self.index)):
            self._decide(now)

    def _decide(self, now: float) -> None:
        with ThreadPoolExecutor(32) as pool:
            awake = [one for one in pool.map(self._report, range(self.terms["hosts"])) if one["state"] != "down"]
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


def _is_working(user: str, since: float) -> bool:
    """A login that came and went between two looks still leaves its mark on logind's folder."""
    try:
        account = pwd.getpwnam(user)
        home, uid = Path(account.pw_dir), account.pw_uid
    except KeyError:
        home, uid = Path("/home", user), None
    sessions = path("/run/systemd/sessions")
    try:
        return bool(activity.work(path("/proc"), path(str(home)), uid)) or (
            sessions.exists() and sessions.stat().st_mtime >= since
        )
    except OSError:
        return True


def _is_going_down() -> bool:
    with suppress(OSError):
        if metadata("instance/preempted") == "TRUE":
            return True
    return attempt("systemctl", "is-system-running", timeout=5).stdout.strip() == "stopping"


def main() -> None:
    """A VM that stops says so, or its silence would keep the others of its stack running for ever."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    guard, looked = None, time.time()
    born = looked
    while True:
        now = time.time()
        try:
            terms: settings.Idle = json.loads(metadata(f"instance/attributes/{settings.IDLE}"))
            if guard is None or guard.terms != terms:
                guard = Guard(terms, int(metadata(f"instance/attributes/{settings.HOST}")), now)
            guard.step(now, _is_working(terms["user"], looked))
            looked = now
            guard.show_life(born, now)
        except (OSError, ValueError, KeyError) as error:
            print(f"The idle check failed, and is tried again: {error!r}", flush=True)
        pause = TICK
        if guard and guard.terms["minutes"]:  # even a very short limit gets two looks
            pause = min(TICK, guard.terms["minutes"] * 60 / 2)
        if signal.sigtimedwait([signal.SIGTERM], pause):
            if guard and _is_going_down():
                guard.say("down", time.time())
            return


if __name__ == "__main__":
    main()
