"""The stand-in's machines: real sshd hosts on loopback, their metadata server, and the meter that bills them."""

import base64
import os
import subprocess
import sys
import threading
import time
import zipfile

from launcher.machines.local import sshd
from tests.standins import mounts
from tests.standins.web import Refusal, Reply, route

# These are in no registry, or are gigabytes. Empty ones let `jax[tpu]` and `jax[cuda12]` resolve, and run on the CPU.
WHEELS = [("libtpu", f"0.0.{n}+standin") for n in range(50, 70)]
WHEELS += [("jax_cuda12_plugin", f"0.{minor}.{n}+standin") for minor in (12, 13) for n in range(5)]


def write_wheels(folder):
    folder.mkdir(exist_ok=True)
    for name, version in WHEELS:
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            files = {
                "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nProvides-Extra: with-cuda\n",
                "WHEEL": "Wheel-Version: 1.0\nGenerator: stand-in\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                "RECORD": "",
            }
            for file, text in files.items():
                wheel.writestr(zipfile.ZipInfo(f"{name}-{version}.dist-info/{file}"), text)


class Guest:
    """One VM. `machine` is the node or instance that it belongs to, with `metadata` and `account`."""

    def __init__(self, cloud, machine, name, folder, index=None):
        self.cloud, self.machine, self.name, self.index = cloud, machine, name, index
        self.ssh = sshd.SshHost(folder)
        self.home = self.ssh.home
        self.preempted = False
        self.made_up_key = base64.b64encode(b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + os.urandom(32)).decode()
        cloud.guests.by_name[name] = self

    @property
    def address(self):
        return f"127.0.0.1:{self.ssh.port if self.cloud.real_hosts else 9}"

    def addresses(self, origin):
        """The internal and the external one. A Cloud Run execution can use only the first, if its network allows."""
        if origin is None or "startup-script" not in self.machine.metadata:  # another network, with its own firewall
            return "127.0.0.1", self.address
        closed = self.address.replace("127.0.0.1", "127.0.0.2")  # no sshd listens there
        return self.address if origin.may_reach_hosts() else closed, closed

    @property
    def host_key(self):
        return self.ssh.host_key.split()[1] if self.cloud.real_hosts else self.made_up_key

    @property
    def env(self):
        return {
            **self.cloud.api_env,
            "GCE_METADATA_HOST": f"{self.cloud.url.removeprefix('http://')}/guests/{self.name}",
            "LAUNCHER_BOOT_DIR": str(self.ssh.folder / "boot"),
            "LAUNCHER_LOCAL": "",
            "LAUNCHER_MOUNT_DIR": str(mounts.folder_of(self)),
            "UV_FIND_LINKS": str(self.cloud.folder / "wheels"),
            **self.cloud.guests.more_env,
        }

    def take_keys(self):
        lines = [line.partition(":") for line in self.machine.metadata.get("ssh-keys", "").splitlines()]
        self.ssh.folder.mkdir(parents=True, exist_ok=True)
        (self.ssh.folder / "authorized_keys").write_text("".join(f"{k}\n" for u, _, k in lines if u == sshd.login()))


class Guests:
    name = "metadata"

    def __init__(self, cloud):
        self.cloud = cloud
        self.by_name = {}
        self.more_env = {}  # for hosts that boot from now on, as is the next
        self.mount_failure = None  # what gcsfuse says in place of mounting

    def boot(self, guests):
        for guest in guests:
            guest.preempted = False
            guest.take_keys()
            mounts.install(guest, self.mount_failure)
            if "startup-script" not in guest.machine.metadata:  # someone else's machine
                continue
            if guest is guest.machine.guests[0] and "tpu-stacks-race" in guest.machine.metadata:
                threading.Thread(target=self._claim_win, args=[guest.env], daemon=True).start()
            (guest.ssh.folder / "boot").mkdir(exist_ok=True)
            failure = self.cloud.boot_failure
            (guest.ssh.folder / "boot" / ("failed" if failure else "ready")).write_text(failure or "")
        if self.cloud.real_hosts:
            sshd.start([guest.ssh for guest in guests], env=[guest.env for guest in guests])

    def _claim_win(self, env):
        """The real part of the startup script."""
        code = "from pulumi_tpu_stacks.guest.boot import claim_win; claim_win()"
        subprocess.run([sys.executable, "-P", "-c", code], env=env, stdin=subprocess.DEVNULL)

    def halt(self, guests, keep_disks):
        if self.cloud.real_hosts:
            sshd.end([guest.ssh for guest in guests])
            for guest in guests:
                mounts.unmount(guest)
        for guest in () if keep_disks else guests:
            sshd.remove_tree(guest.ssh.folder)

    @route("GET", r"/tunnels/([^/]+)")
    def tunnel(self, request, name):
        return {"port": self.by_name[name].ssh.port}

    @route("GET", r"/guests/([^/]+)/computeMetadata/v1/instance/(.+)")
    def read(self, request, name, path):
        guest = self.by_name[name]
        if request.headers.get("metadata-flavor") != "Google":
            raise Refusal(403, "Missing Metadata-Flavor:Google header.")
        if path == "service-accounts/default/token":
            return {"access_token": guest.machine.account, "expires_in": 3600, "token_type": "Bearer"}
        values = {f"attributes/{key}": value for key, value in guest.machine.metadata.items()}
        if guest.index is not None:
            values["attributes/agent-worker-number"] = str(guest.index)
            values["attributes/instance-id"] = guest.machine.name
            values["attributes/worker-network-endpoints"] = ",".join(
                f"unknown:{n}:127.0.0.1" for n, _ in enumerate(guest.machine.guests)
            )
        values["name"] = guest.name
        values["preempted"] = "TRUE" if guest.preempted else "FALSE"
        if path not in values:
            raise Refusal(404, f"{path} was not found")
        return Reply(values[path].encode())


class Meter:
    def __init__(self):
        self.spans = []  # [a machine's path, dollars per hour, start, end or None]

    def set(self, path, rate):
        """From now on the machine bills at `rate`, or not at all if that is None."""
        now = time.time()
        for span in self.spans:
            if span[0] == path and span[3] is None:
                span[3] = now
        if rate is not None:
            self.spans.append([path, rate, now, None])

    @property
    def running(self):
        return sorted(path.rpartition("/")[2] for path, _, _, end in self.spans if end is None)

    def dollars(self):
        return sum(rate * ((end or time.time()) - start) / 3600 for _, rate, start, end in self.spans)
