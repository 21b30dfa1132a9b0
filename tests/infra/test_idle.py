"""The idle guards of one stack on a made-up clock, and what each takes for work."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.bucket.base import FolderBucket
from launcher.host.files import locked
from launcher.host.layout import HostPaths, LeaseKeys
from pulumi_tpu_stacks.guest import activity, idle

ORDER = LeaseKeys("lease").order("idle")


class Memory(dict):
    read, write, delete = dict.get, dict.__setitem__, dict.__delitem__
    create = dict.setdefault


@pytest.fixture(autouse=True)
def off_network(monkeypatch):
    """The addresses at which nothing answers."""
    addresses = set()

    def connect(target, timeout):
        raise TimeoutError if target[0] in addresses else ConnectionRefusedError

    monkeypatch.setattr(idle.socket, "create_connection", connect)
    return addresses


class Pod:
    def __init__(self, hosts=3, minutes=2):
        self.bucket, self.now = Memory(), 0
        self.terms = {"user": "tpus", "store": "gs://bucket", "lease": "lease", "minutes": minutes, "hosts": hosts}
        self.guards = [self.boot(index) for index in range(hosts)]

    def boot(self, index):
        guard = idle.Guard(self.terms, index, self.now, f"host-{index}")
        guard.bucket = self.bucket
        return guard

    def live(self, seconds, working=(), silent=()):
        """Whether the release is due by the end."""
        for _ in range(int(seconds / idle.TICK)):
            self.now += idle.TICK
            for guard in self.guards:
                if guard.index not in silent:
                    guard.step(self.now, guard.index in working)
        return ORDER in self.bucket and json.loads(self.bucket[ORDER])["at"] <= self.now


def test_idle_machines_are_released_soon_after_their_minutes_and_not_before():
    pod = Pod()
    assert not pod.live(3600, working=[2])
    assert not pod.live(120)
    assert pod.live(100)


def test_a_stack_without_the_limit_is_never_released():
    assert not Pod(minutes=None).live(3600)


@pytest.mark.parametrize("dies_after", [10, 100, 120, 130])
def test_a_silent_guard_is_not_an_idle_host(dies_after):
    pod = Pod()
    pod.live(dies_after)
    assert not pod.live(1000, silent=[1])


@pytest.mark.parametrize("host", [0, 2])
def test_a_host_that_crashed_does_not_keep_the_others_running(off_network, host):
    pod = Pod()
    pod.live(3600, working=[0, 1, 2])
    off_network.add(f"host-{host}")
    assert not pod.live(idle.REBOOT, silent=[host])
    assert not pod.live(3600, working=[1], silent=[host])
    assert pod.live(240, silent=[host])


@pytest.mark.parametrize("host", [0, 2])
def test_a_host_that_never_came_up_does_not_keep_the_others_running(host):
    pod = Pod()
    assert not pod.live(idle.REBOOT, silent=[host])
    assert pod.live(120, silent=[host])


def test_a_busy_host_that_its_peers_cannot_reach_is_not_taken_for_dead(off_network):
    off_network.add("host-1")
    assert not Pod().live(3600, working=[1])


def test_a_busy_report_without_an_address_holds_for_good():
    pod = Pod()
    pod.bucket["leases/lease/idle/host-1.json"] = b'{"format": 1, "at": 0, "state": "busy"}'
    assert not pod.live(3600, silent=[1])


@pytest.mark.parametrize("host", [0, 2])
def test_work_that_starts_after_the_order_withdraws_it(host):
    pod = Pod()
    while ORDER not in pod.bucket:
        pod.live(idle.TICK)
    assert not pod.live(600, working=[host])


def test_a_vm_that_shut_down_does_not_keep_the_others_running_and_counts_again_once_back():
    for comes_back in (False, True):
        pod = Pod()
        pod.guards[0].say("down", pod.now)
        if comes_back:
            pod.guards[0] = pod.boot(0)
        assert pod.live(600, working=[0], silent=[] if comes_back else [0]) is not comes_back


@given(st.lists(st.tuples(st.integers(1, 20), st.sets(st.integers(0, 1)), st.sets(st.integers(0, 1))), max_size=6))
def test_no_order_is_ever_written_soon_after_work_that_a_guard_saw(phases):
    pod, last_work = Pod(hosts=2), 0
    for ticks, working, silent in phases:
        for _ in range(ticks):
            had_order = ORDER in pod.bucket
            pod.live(idle.TICK, working, silent)
            if ORDER in pod.bucket and not had_order:
                assert pod.now - last_work >= 120
            last_work = pod.now if working - silent else last_work


def process(proc, name, uid=0, login=activity.NO_LOGIN, holds="/dev/null", state="S"):
    folder = proc / str(100 + len(list(proc.iterdir())))
    (folder / "fd").mkdir(parents=True)
    (folder / "fd/3").symlink_to(holds)
    (folder / "status").write_text(f"Name:\t{name}\nState:\t{state}\nUid:\t{uid}\t{uid}\n")
    (folder / "loginuid").write_text(str(login))


@pytest.mark.parametrize(
    ("details", "is_work"),
    [
        ({"name": "tmux: server", "uid": 1001, "login": 1001}, True),
        ({"name": "rsync", "login": 1002}, True),  # under a teammate's sudo
        ({"name": "python3", "uid": 1001}, True),
        ({"name": "python3", "holds": "/dev/vfio/0"}, True),  # in a container
        ({"name": "python3", "holds": "/dev/accel2"}, True),
        ({"name": "python3", "holds": "/dev/nvidia0"}, True),
        ({"name": "nvidia-persiste", "holds": "/dev/nvidia0"}, False),
        ({"name": "healthagent", "uid": 2000}, False),
        ({"name": "systemd", "uid": 1001, "login": 1001}, False),
        ({"name": "python3", "uid": 1001, "state": "Z"}, False),
    ],
)
def test_what_counts_as_work(tmp_path, details, is_work):
    process(tmp_path, **details)
    assert bool(activity.work(tmp_path, tmp_path / "home", 1001)) is is_work


def computes(proc, cores, name="python3", flags=0, in_children=False):
    """At which looks of an hour the CPU counts as in use. `cores` gives the load at each second."""
    cpu, used, found = activity.Cpu(proc), 0, []
    (proc / "7").mkdir()
    for now in range(0, 3600, 10):
        used += round(10 * cores(now) * os.sysconf("SC_CLK_TCK"))
        times = f"0 0 {used} 0" if in_children else f"{used} 0 0 0"
        (proc / "7/stat").write_text(f"7 ({name}) S 1 7 7 0 -1 {flags} 0 0 0 0 {times} 20 0 1 0 5")
        found += [now] * cpu.is_sustained(now, idle.SUSTAINED)
    return found


@pytest.mark.parametrize("details", [{}, {"name": "my (odd) job"}, {"name": "sh", "in_children": True}])
def test_a_container_that_computes_on_the_cpu_alone_is_work_until_it_stops(tmp_path, details):
    found = computes(tmp_path, lambda now: 1 if now < 3000 else 0, **details)
    assert found == list(range(70, 3050, 10))


@pytest.mark.parametrize(
    ("cores", "details"),
    [
        (lambda now: 0.2, {}),
        (lambda now: 64 if now % 600 < 40 else 0, {"name": "apt-get"}),
        (lambda now: 1, {"name": "google_osconfig"}),
        (lambda now: 1, {"name": "kworker/0:1", "flags": activity.KERNEL_THREAD}),
    ],
)
def test_the_background_of_an_unused_host_is_not_work(tmp_path, cores, details):
    assert computes(tmp_path, cores, **details) == []


@pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux")
def test_the_cpu_time_of_a_real_process_and_its_children_is_read(tmp_path):
    spin = f"{sys.executable} -c 'import time\nwhile time.process_time() < 0.3: pass'; echo; read line"
    with subprocess.Popen(["sh", "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        (tmp_path / str(shell.pid)).symlink_to(f"/proc/{shell.pid}")
        shell.stdout.readline()
        assert 0.25 < activity._cpu_seconds(tmp_path) < 0.6


def test_a_job_and_unsaved_outputs_are_work(tmp_path):
    paths = HostPaths(tmp_path)
    with locked(paths.busy):
        assert activity.work(tmp_path, tmp_path, None) == "a job"
    assert activity.work(tmp_path, tmp_path, None) is None
    FolderBucket(str(paths.unsaved)).write("run-1", b"")
    assert "outputs" in activity.work(tmp_path, tmp_path, None)


@pytest.mark.skipif(sys.platform != "linux", reason="hosts run Linux")
def test_a_real_process_is_work_until_it_ends(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        (tmp_path / str(child.pid)).symlink_to(f"/proc/{child.pid}")
        assert activity.work(tmp_path, tmp_path, os.getuid()) == "the process cat"
    assert activity.work(tmp_path, tmp_path, os.getuid()) is None


@pytest.mark.parametrize(
    ("numbering", "told", "index"),
    [
        ({}, {"agent-worker-number": "3"}, 3),
        ({"slices": 2}, {"agent-worker-number": "1", "instance-id": "pod-ab12-1"}, 5),
        ({"slices": 2, "by_name": True}, {"name": "pod-ab12-1-002"}, 5),
    ],
)
def test_a_host_finds_its_number_across_slices(monkeypatch, numbering, told, index):
    monkeypatch.setattr(idle, "metadata", lambda path: told[path.rpartition("/")[2]])
    assert idle.host_index({"hosts": 8, **numbering}) == index
