"""A stand-in for Google Cloud on loopback, and the one handle that tests hold.

    with Cloud(tmp_path / "cloud") as cloud:      # real_hosts=False starts no sshd
        env = {**os.environ, **cloud.env}         # for Pulumi, the launcher and Google's libraries
        ...                                       # Rig(folder, cloud.env) runs the shipped stacks against it

`name` below is any part of a node's or VM's name, and may be left out where just one matches.

Look      machine(name), machines: each has state, zone, metadata and guests (with home and ssh)
          tpus.requests, compute.disks, resources.history, is_empty
          storage.blobs[bucket][key].data, scheduler.sent, calls["tpu"], calls["tpu.get_node"]
          meter.dollars(), meter.running, tpus.most_at_once
Machines  preempt(name, host=None, notice=0, reported_after=0, state="PREEMPTED"), set_state(state, name)
          holding = True keeps new machines in CREATING or PROVISIONING; boot_failure = "text"
          holding = {zone} does so in those zones only; publishes_keys = False; age = 3600 backdates new machines
          add_existing(accelerator, name, zone) makes someone else's; tpus.replaces_slices = True
          groups.groups: path to group; groups.break_down(group) is a hardware fault, and groups.heal(group) its end
Zones     refuse(zone, kind="capacity", times=None, accelerator=None), with the kinds of texts.py
          allow(zone, accelerator=None); tpus.quota = 1; compute.disk_quota = 2
          A queued request waits for as long as its zone is refused for capacity.
APIs      outages = {"tpu"} answers 503 (also compute, storage, secretmanager, cloudbilling, metadata)
          disabled = {"tpu"}; iam.lacking = {"tpu.nodes.create"}; undeletable = True
          tpus.unreachable = [zone]; compute.unreachable = [zone]; billing.factor = 2
Limits    fire(now=None) does what Scheduler and Compute Engine would have done by `now`; the jobs that run
          every minute run on each call. keep_firing(seconds) does so in the background.
Watcher   Each of those checks may start a cloud watcher. run.executions and run.running: each has log, peak_memory,
          kill() and time_out(). run.failure = "text" fails them at their start; run.denied lists what IAM refused.
"""

import os
import shlex
import sys
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

from launcher.machines import catalog
from launcher.machines.local import sshd
from tests.standins import texts, web
from tests.standins.compute import Compute, Vm
from tests.standins.groups import Groups
from tests.standins.hosts import Guests, Meter, write_wheels
from tests.standins.offline import NO_METADATA
from tests.standins.project import Billing, Iam, Secrets
from tests.standins.resources import Resources
from tests.standins.run import Run
from tests.standins.scheduler import Scheduler
from tests.standins.storage import Storage
from tests.standins.tpu import Tpus
from tests.standins.web import Refusal, Reply

PROGRAMS = {"pulumi-resource-gcp": "provider.py", "gcloud": "tunnel.py"}


class Closed(Exception):
    pass


class Cloud:
    project = "stand-in"

    def __init__(self, folder, real_hosts=True):
        self.folder, self.real_hosts = Path(folder).resolve(), real_hosts
        self.lock = threading.Condition()  # held by whatever looks at or changes the cloud
        self.closed = False
        self.calls = Counter()
        self.refusals, self.outages, self.disabled = {}, set(), set()
        self.holding, self.undeletable, self.publishes_keys, self.boot_failure = False, False, True, None
        self.meter, self.billing = Meter(), Billing()
        self.storage, self.tpus, self.compute, self.guests = Storage(self), Tpus(self), Compute(self), Guests(self)
        self.iam, self.secrets, self.scheduler, self.resources = (
            Iam(self),
            Secrets(self),
            Scheduler(self),
            Resources(self),
        )
        self.run, self.groups, self.age = Run(self), Groups(self), 0
        self.services = (self.storage, self.guests, self.tpus, self.compute, self.secrets, self.iam, self.billing)
        self.services += (self.scheduler, self.run, self.groups, self.resources)

    def start(self):
        (self.folder / "bin").mkdir(parents=True, exist_ok=True)
        for name, source in PROGRAMS.items():
            argv = shlex.join([sys.executable, "-P", str(Path(__file__).with_name(source))])
            (self.folder / "bin" / name).write_text(f'#!/bin/sh\nexec {argv} "$@"\n')
            (self.folder / "bin" / name).chmod(0o755)
        if self.real_hosts:
            write_wheels(self.folder / "wheels")
        self.server = web.serve(self.answer)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(
            target=self.server.serve_forever, args=[0.2 if self.real_hosts else 0.005], daemon=True
        ).start()
        return self

    def stop(self):
        with self.lock:
            self.closed = True
            for execution in self.run.running:
                execution.kill()
            self.guests.halt([guest for machine in self.machines for guest in machine.guests], keep_disks=True)
        self.server.shutdown()
        self.server.server_close()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    @property
    def api_env(self):
        """Points Google's libraries here, and keeps them from looking for the real thing."""
        return {
            "LAUNCHER_GOOGLE_API": self.url,
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "stand-in",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            "CLOUDSDK_CONFIG": str(self.folder / "no-credentials"),
            **NO_METADATA,
            **dict.fromkeys(("no_proxy", "NO_PROXY"), f"127.0.0.1,{os.environ.get('no_proxy', 'localhost')}"),
        }

    @property
    def env(self):
        return self.api_env | {
            "GOOGLE_PROJECT": self.project,
            "GOOGLE_CLOUD_PROJECT": self.project,
            "LAUNCHER_SSH_USER": sshd.login(),
            "PULUMI_SKIP_UPDATE_CHECK": "true",
            "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
            "PATH": os.pathsep.join([str(self.folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        }

    def answer(self, request):
        with self.lock:
            try:
                for service in self.services:
                    if found := web.find_handler(service, request):
                        self.calls.update([service.name, f"{service.name}.{found[0].__name__}"])
                        self.check_service(service.name)
                        answer = found[0](service, request, *found[1])
                        return answer if isinstance(answer, Reply) else web.as_json(answer)
                raise Refusal(400, f"The stand-in has no {request.method} {request.path}")
            except Closed:
                return web.as_error(Refusal(503, "The stand-in has stopped."))
            except Refusal as refusal:
                return Reply(code=304) if refusal.code == 304 else web.as_error(refusal)
            finally:
                self.lock.notify_all()

    def check_service(self, name):
        if self.closed or name in self.outages:
            raise Refusal(503, "The service is currently unavailable.")
        if name in self.disabled:
            raise Refusal(403, texts.DISABLED.format(api={"tpu": "Cloud TPU API"}.get(name, f"{name}.googleapis.com")))

    def check_deletable(self):
        if self.undeletable:
            raise Refusal(400, "The resource is not ready to be deleted.")

    def check_attachments(self, subnetwork, zone):
        if subnetwork and f"/regions/{catalog.region_of(zone)}/" not in subnetwork:
            raise Refusal(400, f"Invalid value for field 'subnetwork': {subnetwork} is not in the region of {zone}")

    def wait_until(self, condition):
        """Called with the lock held, which others get meanwhile."""
        while not self.closed and not condition():
            self.lock.wait(0.05)
        if self.closed:
            raise Closed

    def later(self, seconds, action):
        def run():
            with self.lock:
                try:
                    if not self.closed:
                        action()
                except Closed:
                    pass
                except Exception:
                    traceback.print_exc()
                self.lock.notify_all()

        timer = threading.Timer(seconds, run)
        timer.daemon = True
        timer.start()

    def refuse(self, zone, kind="capacity", times=None, accelerator=None):
        self.refusals[(zone, accelerator) if accelerator else zone] = (kind, times)

    def allow(self, zone, accelerator=None):
        self.refusals.pop((zone, accelerator) if accelerator else zone, None)

    def refused_for(self, zone, accelerator):
        return self.refusals.get((zone, accelerator), self.refusals.get(zone, (None,)))[0]

    def is_full(self, zone, accelerator):
        return self.refused_for(zone, accelerator) is not None

    def is_holding(self, zone):
        return self.holding is True or zone in (self.holding or ())

    def refusal(self, zone, accelerator=None):
        """The kind of error that a request meets, which counts as one of its `times`."""
        accelerator = accelerator if (zone, accelerator) in self.refusals else None
        kind, times = self.refusals.get((zone, accelerator) if accelerator else zone, (None, None))
        if times == 1:
            self.allow(zone, accelerator)
        elif times:
            self.refuse(zone, kind, times - 1, accelerator)
        return kind

    @property
    def machines(self):
        with self.lock:
            return [*self.tpus.nodes.values(), *self.compute.vms.values()]

    @property
    def is_empty(self):
        """Whether nothing of any compute stack is left that could bill."""
        ours = [disk for disk in self.compute.disks.values() if disk.get("labels")]
        return not (
            self.machines or self.tpus.requests or self.groups.groups or ours or self.scheduler.jobs or self.run.running
        )

    def machine(self, name="", host=None):
        found = [machine for machine in self.machines if name in machine.name]
        found = [m for m in found if host is None or not isinstance(m, Vm) or m.name.endswith(f"-{host}")]
        if len({getattr(machine, "group", None) or machine for machine in found}) == 1:
            return found[0]  # any VM of a pod stands for it
        assert len(found) == 1, f"{name!r} matches {[machine.name for machine in found]}"
        return found[0]

    def add_existing(self, accelerator, name, zone, account="lab@stand-in.iam.gserviceaccount.com", **more):
        """A spot TPU or VM that another tool made, with another user's key. `more` changes what Google was told."""
        shape, scopes = catalog.shape(accelerator), ["https://www.googleapis.com/auth/cloud-platform"]
        metadata = {"ssh-keys": "alice:ssh-ed25519 AAAA alice"}
        with self.lock:
            if shape.kind == "tpu":
                body = {"acceleratorType": shape.accelerator, "networkConfig": {"enableExternalIps": True}}
                body |= {"schedulingConfig": {"spot": True}, "serviceAccount": {"email": account, "scope": scopes}}
                path = f"projects/{self.project}/locations/{zone}/nodes/{name}"
                operation = self.tpus.create(path, body | {"metadata": metadata} | more)
                self.wait_until(lambda: operation["done"])
            else:
                inputs = {"name": name, "zone": zone, "machineType": shape.machine_type, "metadata": metadata}
                inputs |= {"bootDisk": {"source": self.compute.add_disk(zone, name)}}
                inputs |= {"networkInterfaces": [{"accessConfigs": [{}]}], "scheduling": {"provisioningModel": "SPOT"}}
                inputs |= {"serviceAccount": {"email": account, "scopes": scopes}}
                self.compute.create(f"projects/{self.project}/zones/{zone}/instances/{name}", inputs | more)
        return self.machine(name)

    def set_state(self, state, name="", host=None):
        """Changes only what the API says and bills. The hosts are left as they are."""
        with self.lock:
            self.machine(name, host).enter(state)

    def preempt(self, name="", host=None, notice=0, reported_after=0, state="PREEMPTED"):
        """Flag the notice, end the hosts `notice` seconds later, and have the API say so after `reported_after` more.

        `host` picks one GPU VM, or the only worker of a TPU that dies before the API reports. A plain node is left in
        `state`, or is gone if that is None. This returns once the hosts are dead.
        """
        with self.lock:
            machine = self.machine(name, host)
            is_vm = isinstance(machine, Vm)
            guests = machine.guests if is_vm or host is None else [machine.guests[host]]
            for guest in guests:
                guest.preempted = True
        time.sleep(notice)

        def report():
            if is_vm:
                self.compute.record(machine, "compute.instances.preempted")
                self.groups.lose(machine) if machine.inputs["bootDisk"].get("autoDelete") else machine.halt()
            elif self.tpus.nodes.get(machine.path) is machine:
                self.guests.halt(machine.guests, keep_disks=False)
                self.tpus.lose(machine, state)

        with self.lock:
            self.guests.halt(guests, keep_disks=is_vm)
            if machine in self.machines:
                self.meter.set(machine.path, None)
            if reported_after:
                self.later(reported_after, report)
            else:
                report()

    def fire(self, now=None, only=""):
        """`only` runs just the jobs whose name ends so: deadline or orders."""
        now = time.time() if now is None else now
        with self.lock:
            for vm in self.compute.vms.values():
                if vm.state == "RUNNING" and vm.scheduling.get("terminationTime", "9")[:19] <= web.timestamp(now)[:19]:
                    assert vm.scheduling["instanceTerminationAction"] == "STOP"
                    self.compute.record(vm, "compute.instances.deferredStop")
                    vm.halt()
            self.tpus.expire(now)
            self.groups.expire(now)
            self.scheduler.fire(now, only)
            self.wait_until(
                lambda: all(operation["done"] for operation in self.tpus.operations.values()) or self.holding
            )

    def keep_firing(self, seconds=1.0):
        def again():
            self.fire()
            self.later(seconds, again)

        self.later(seconds, again)
