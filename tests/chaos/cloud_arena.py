"""The arena of the cloud's cases. Pulumi makes the base and each stack once, and a case starts from a copy of that.

The copy has no machines, so every run begins by asking for them. Two short cuts save time: watchers look and try again
sooner than in Google's cloud, and the cloud watcher's packages are installed once.
"""

import copy
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

from launcher.bucket import open_bucket
from launcher.common.records import decode
from launcher.cost import ledger
from launcher.history.events import Event
from launcher.history.queue import QueueKeys
from launcher.host.layout import RunKeys
from tests.chaos.arena import RUN, Arena, command_line, empty, private_mounts
from tests.standins import web
from tests.standins.cloud import Cloud
from tests.support.capacity import BASE, WAYS, A, clean_up, new_stack


class Stack(NamedTuple):
    hosts: int
    config: dict


STACKS = {
    "pod": Stack(2, {"accelerator": "v5p-16", "zones": [A]}),
    "group": Stack(2, {"accelerator": "v5p-16", "api": "compute", "zones": [A]}),
    "slices": Stack(2, WAYS["slices"]),
    "queued-slices": Stack(2, WAYS["queued-slices"] | {"queueHours": 0.02}),
    "race": Stack(1, WAYS["race"] | {"queueHours": 0.02}),
    "gpus": Stack(2, {"accelerator": "l4", "hosts": 2}),
    "flex-gpus": Stack(2, WAYS["flex-gpus"] | {"queueHours": 0.02}),
}

UNAVAILABLE = web.as_error(web.Refusal(503, "The service is currently unavailable."))
SHORT_CUTS = """
import os, subprocess, sys
if sys.orig_argv[1:3] == ["-m", "launcher"] or "launcher.cloud_watcher" in sys.orig_argv[:4]:
    from launcher.runs.decide import Timeouts
    Timeouts.__init__.__kwdefaults__.update(poll=0.5, ask_cloud=5, retry=2, longest_retry=8, slice=5)
elif sys.orig_argv[1:4] == ["-m", "pip", "install"] and "--no-compile" in sys.orig_argv:
    (target,) = [word for word in sys.orig_argv if word.startswith("--target=")]
    if not os.path.exists(packages := {packages!r}):
        words = [word for word in sys.orig_argv if word not in (target, "--no-compile")]
        subprocess.run([*words, f"--target={{packages}}"], check=True)
    os.symlink(packages, target.removeprefix("--target="))
    os._exit(0)
"""


def mentions(request, text):
    """In its URL, or in the first lines of its body, where an upload has its name."""
    return text in unquote(request.url) or text.encode() in request.body[:4096]


@dataclass
class Hold:
    """Keeps the senders of some requests waiting, until it is lifted."""

    matches: Callable[[web.Request], bool]
    acts_first: bool  # the cloud does what was asked, and only its reply waits; otherwise the request is lost
    is_reached: bool = False


class UnreliableCloud(Cloud):
    hold = None
    loses_reply = None  # says of a request that was carried out whether its sender hears only of an error

    def answer(self, request):
        hold = self.hold if self.hold and self.hold.matches(request) else None
        if hold and not hold.acts_first:
            self._wait_out(hold)
            return UNAVAILABLE  # else the upload of a host that died meanwhile could arrive during the next attempt
        reply = super().answer(request)
        if hold and hold.acts_first and reply.code < 300:
            self._wait_out(hold)
        if (loses_reply := self.loses_reply) and reply.code < 300 and loses_reply(request):
            return UNAVAILABLE
        return reply

    def _wait_out(self, hold):
        with self.lock:
            hold.is_reached = True
            self.wait_until(lambda: self.hold is not hold)

    def mend(self):
        self.hold, self.loses_reply, self.outages = None, None, set()


class CloudArena(Arena):
    def __init__(self, folder):
        private_mounts()
        self.cloud = cloud = UnreliableCloud(folder / "cloud").start()
        super().__init__(folder / "rig", cloud.env)
        short_cuts = SHORT_CUTS.format(packages=str(folder / "packages"))
        (self.shims / "sitecustomize.py").write_text(short_cuts)
        (site,) = cloud.run.image("python:3.12-slim").parent.glob("lib/*/site-packages")
        (site / "short_cuts.py").write_text(short_cuts)
        (site / "short_cuts.pth").write_text("import short_cuts\n")
        for name, stack in STACKS.items():
            new_stack(self.rig, name, **stack.config)
        self.rig.up(BASE)
        self.store, self.copies = self.rig.stack(BASE).bucket_url(), {}
        self._keep(BASE)
        cloud.keep_firing(2)

    def _tables(self):
        """All that a stack or a run changes in the cloud, apart from the machines."""
        cloud = self.cloud
        return [cloud.storage.blobs, cloud.resources.declared, cloud.scheduler.jobs, cloud.run.jobs]

    def _keep(self, name):
        with self.cloud.lock:
            self.copies[name] = copy.deepcopy((self._tables(), self.cloud.iam.grants))
        shutil.copytree(self.rig.state, self.rig.folder / "states" / name)

    def _restore(self, name):
        with self.cloud.lock:
            tables, self.cloud.iam.grants = copy.deepcopy(self.copies[name])
            for table, kept in zip(self._tables(), tables, strict=True):
                table.clear()
                table.update(kept)
        for folder in (self.rig.state, self.rig.home):
            empty(folder)
        shutil.copytree(self.rig.folder / "states" / name, self.rig.state, dirs_exist_ok=True)

    def reset(self, case):
        start_from = BASE if case.fault.endswith("in Pulumi") else case.stack
        if start_from not in self.copies:
            self._restore(BASE)
            self.rig.tpus("up", "-s", case.stack, timeout=600)
            self._keep(case.stack)
            self.clear()
        self._restore(start_from)
        self.stack, self.hosts = case.stack, STACKS[case.stack].hosts
        self.begin(self.store)

    def clear(self):
        self.cloud.mend()
        clean_up(self.cloud)
        super().clear()
        with self.cloud.lock:
            self.cloud.wait_until(lambda: not self.cloud.run.running)
            self.cloud.run.executions.clear()
            self.cloud.meter.spans.clear()

    def _blobs(self, prefix):
        with self.cloud.lock:
            buckets = self.cloud.storage.blobs.values()
            return {key: blob for blobs in buckets for key, blob in blobs.items() if key.startswith(prefix)}

    def events(self, kind=object, run=RUN):
        """Also while the bucket is down."""
        found = [decode(blob.data, Event, key) for key, blob in sorted(self._blobs(RunKeys(run).events).items())]
        return [event for event in found if isinstance(event, kind)]

    def skip_silence(self):
        """Spares the 75 seconds after which the signs of life of a killed watcher expire."""
        with self.cloud.lock:
            for blobs in self.cloud.storage.blobs.values():
                for key in [key for key in blobs if key.startswith((RunKeys(RUN).watchers, QueueKeys.BEATS))]:
                    del blobs[key]

    def guest(self, host):
        """Once the losers of a race are gone."""

        def guests():
            machines = sorted(self.cloud.machines, key=lambda machine: machine.name)
            found = [guest for machine in machines for guest in machine.guests]
            return found if len(found) == self.hosts else None

        return self.until(guests, "one set of machines")[host]

    def logs(self):
        logs = [each.log for each in self.cloud.run.executions if each.log.exists()]
        return [f"Cloud watcher {log.stem}:\n{log.read_text()}" for log in logs]

    def still_billing(self, case):
        cloud = self.cloud
        with cloud.lock:
            paths = [*(each.path for each in cloud.machines), *cloud.tpus.requests, *cloud.groups.groups]
            left = [*paths, *cloud.scheduler.jobs, *cloud.meter.running, *self._blobs("queues/")]
        yield from (f"left in the cloud: {each}" for each in left)
        yield from (f"the cloud watcher was not allowed to {each}" for each in cloud.run.denied)
        last_entries = {entry.lease.id: entry for entry in ledger.read(open_bucket(self.store), self.stack)}
        yield from (f"the ledger is open: {entry}" for entry in last_entries.values() if entry.share)

    def strays(self, case):
        return [command_line(process) for process in self.processes()]
