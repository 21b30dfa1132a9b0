"""What makes the loop quick on any machine, as counts. Times are in `make bench`."""

import json
import os
import resource
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks import source_tree
from benchmarks.far_cloud import LONG_TRIP, cloud_pod, in_series
from benchmarks.pod import local_pod
from launcher.bucket import open_bucket
from launcher.common.errors import Unavailable
from launcher.history import events
from launcher.history.journal import Journal
from launcher.host import housekeeping, spares
from launcher.host.layout import HostPaths
from launcher.machines.local import sshd
from launcher.ssh.fleet import Fleet
from launcher.ssh.identity import public_key
from tests.standins.fixtures import cloud  # noqa: F401
from tests.support import samples
from tests.support.rig import CHECKOUT

e2e = pytest.mark.e2e

HOSTS = 3
QUERIES = [("status",), ("health",), ("exec", "--", "true"), ("logs",)]
HEAVY = {"pulumi", "pulumi_gcp", "google", "grpc", "requests", "rich", "pydantic", "apprise", "jax"}
# Takes the place of `python` in `python -m launcher`, and tells what was imported and started.
SPY = """
import atexit, json, runpy, sys
started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(str(args[0]).split("/")[-1]))
atexit.register(lambda: print(json.dumps([started, list(sys.modules)]), file=sys.stderr))
sys.argv = sys.argv[3:]
runpy.run_module("launcher", run_name="__main__")
"""
SPIED = (sys.executable, "-c", SPY)
TELL_CALLS = """
import atexit, json, runpy, sys
from launcher.ssh.link import Link
calls, fetch = [], Link.fetch
Link.fetch = lambda link, op, *more, **arguments: calls.append(op) or fetch(link, op, *more, **arguments)
atexit.register(lambda: print(json.dumps(calls), file=sys.stderr))
sys.argv = sys.argv[3:]
runpy.run_module("launcher", run_name="__main__")
"""
CALLS_TOLD = (sys.executable, "-c", TELL_CALLS)
NO_ENTRIES = """
from unittest import mock
from launcher.cli import main
from launcher.common.errors import Unavailable
with mock.patch("launcher.history.queue.RunQueue.add", side_effect=Unavailable("The queue is away.")):
    main()
"""


def seen(stderr):
    started, modules = json.loads(stderr.splitlines()[-1])
    return set(started), set(modules)


def once_each(pod):
    return Counter(range(len(pod.hosts)))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return source_tree.write(tmp_path_factory.mktemp("tree"), 200)


@pytest.fixture(scope="module")
def pod(tmp_path_factory, tree):
    """With no background watcher, whose connections would be counted as the command's."""
    with local_pod(tmp_path_factory.mktemp("local"), HOSTS, tree, watcher=False) as made:
        yield made


@e2e
def test_the_laptop_uploads_one_archive_and_then_only_changes(pod):
    first, archive = pod.first_launch(), pod.archive_size()
    assert archive < first.ssh_bytes + first.bucket_bytes < 1.1 * archive

    bundles = set(pod.rig.bucket.glob("bundles/*"))
    pod.finish()
    unchanged = pod.launch()
    assert set(pod.rig.bucket.glob("bundles/*")) == bundles
    assert unchanged.ssh_bytes <= 1600 * HOSTS

    edited = pod.relaunch()
    (patch,) = set(pod.rig.bucket.glob("bundles/*")) - bundles
    assert patch.stat().st_size < 500
    assert edited.ssh_bytes <= 1600 * HOSTS
    assert first.connections == unchanged.connections == edited.connections == once_each(pod)


@e2e
def test_no_private_key_reaches_the_hosts_or_the_bucket(pod):
    pod.relaunch()
    pod.finish()
    secret = (pod.rig.home / "ssh/id_ed25519").read_bytes().splitlines()[4]
    folders = [pod.rig.bucket, *(host.home for host in pod.hosts)]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    assert len(files) > 200 * HOSTS
    assert [path for path in files if secret in path.read_bytes()] == []


@e2e
def test_commands_connect_once_and_load_neither_pulumi_nor_google(pod):
    spied = {"train": pod.relaunch(SPIED), **{words[0]: pod.tpus(*words, before=SPIED) for words in QUERIES}}
    for command, sample in spied.items():
        started, modules = seen(sample.stderr)
        assert started <= {"git"}, command
        assert modules & HEAVY == set(), command
        assert sample.connections == once_each(pod) or (command == "logs" and max(sample.connections.values()) == 1)


@e2e
def test_a_relaunch_calls_each_host_three_times(pod):
    """The first call serves both the verdict of the run before and the new run."""
    pod.relaunch()
    calls = json.loads(pod.relaunch(CALLS_TOLD).stderr.splitlines()[-1])
    assert Counter(calls) == {"inspect": HOSTS, "prepare": HOSTS, "go": HOSTS}
    assert [run["state"] for run in pod.rig.json("runs")][-2:] == ["succeeded", "running"]


@e2e
def test_no_job_starts_if_its_entry_in_the_queue_fails_in_the_background(tmp_path, tree):
    """With no entry, no cloud watcher would ever see the run through."""
    words = ["train", "-s", "local", "--name", "unlisted", "--no-jax", "--sync", tree, "--", "touch ~/started"]
    with local_pod(tmp_path, 1, tree) as pod:
        done = pod.rig.run(sys.executable, "-c", NO_ENTRIES, *words, check=False)
        assert (done.returncode, done.stderr.splitlines()[-1]) == (Unavailable.exit_code, "Error: The queue is away.")
        assert not (pod.hosts[0].home / "started").exists()
        assert pod.rig.json("runs", "unlisted")["state"] == "cancelled"


@e2e
def test_a_computer_that_has_never_reached_the_hosts_finds_them_at_its_first_look(pod):
    pod.relaunch()
    shutil.rmtree(pod.rig.home / "cache/pins")
    try:
        run = pod.rig.json("status", "-s", "local")["run"]
    finally:
        pod.reach_through_relay()
    assert (run["state"], run["detail"]) == ("running", "")


@e2e
@pytest.mark.parametrize(("word", "code"), [("--help", 0), ("typo", 2)])  # a typo loads every command's module
def test_help_loads_no_workflow(word, code):
    done = subprocess.run([*SPIED, "python", "-m", "launcher", word], cwd=CHECKOUT, capture_output=True, text=True)
    started, modules = seen(done.stderr)
    assert (done.returncode, started) == (code, set())
    assert modules & (HEAVY | {"fabric", "paramiko", "yaml", "launcher.runs", "launcher.machines"}) == set()


@e2e
def test_following_a_log_does_not_hold_it_in_memory(pod):
    pod.finish()
    size, job = 100_000_000, '[ "$LAUNCHER_HOST_INDEX" != 0 ] || yes {} | head -c {}'
    sample = pod.tpus("train", "--no-jax", "--sync", pod.tree, "--", job.format("x" * 99, size))
    assert sample.printed == size
    assert sample.memory < size


@e2e
def test_a_remembered_address_never_takes_a_job_to_another_machine(pod, tmp_path):
    """The stranger would let us in, as a teammate's pod that has inherited the address would."""
    stranger, ports = sshd.SshHost(tmp_path / "stranger"), list(pod.relay.targets)
    with pod.rig.active():
        sshd.start([stranger], [public_key()])
    try:
        pod.relay.targets[1] = stranger.port
        assert pod.relaunch().connections[1] >= 1
        assert not stranger.used.exists()

        pod.reach_through_relay()
        pod.relay.targets[:] = reversed(ports)
        pod.finish()
        pod.tpus("train", "--no-jax", "--sync", pod.tree, "--", "echo $LAUNCHER_HOST_INDEX >~/index")
        assert [int((host.home / "index").read_text()) for host in pod.hosts] == list(range(HOSTS))

        pod.reach_through_relay()
        pod.relay.targets[:] = [stranger.port] * HOSTS
        keys = {host.host_key for host in pod.hosts}
        pod.rig.tpus("preempt", "-s", "local")
        assert "replace the machines" in pod.rig.tpus("train", "-s", "local", "--dry-run", "--", "true").stdout
        pod.rig.tpus("up", "-s", "local")
        pod.launch()
        assert keys.isdisjoint(host.host_key for host in pod.hosts)
        assert not stranger.used.exists()
    finally:
        sshd.remove([stranger])
        pod.relay.targets[:] = [host.port for host in pod.hosts]
        pod.reach_through_relay()


@e2e
def test_the_cloud_is_asked_little(tmp_path, tree):
    """The most requests to the bucket, to other APIs, and in series. This train also closes the run before."""
    most = {"train": (23, 0, 8), "status": (8, 3, 4), "health": (8, 0, 4), "exec": (2, 0, 2)}
    with cloud_pod(tmp_path, 2, tree) as pod:
        pod.launch()
        pod.relay.round_trip = LONG_TRIP
        spied = {"train": pod.relaunch(SPIED)}
        spied |= {words[0]: pod.tpus(*words, before=SPIED) for words in QUERIES if words[0] in most}
    for command, sample in spied.items():
        (started, modules), asked = seen(sample.stderr), Counter(kind for kind, _, _ in sample.requests)
        assert 0 < asked["bucket"] <= most[command][0], command
        assert asked["api"] == most[command][1], command
        assert in_series(sample.requests) <= most[command][2], command
        assert modules.isdisjoint(
            {"pulumi", "google.cloud.tpu_v2", "google.cloud.compute_v1", "google.cloud.secretmanager"}
        ), command
        assert (started <= {"git"}, sample.connections) == (True, once_each(pod)), command


def test_a_long_journal_is_read_with_one_request(cloud):  # noqa: F811
    cloud.storage.add_bucket("bucket")
    journal = Journal(open_bucket("gs://bucket"), "run")
    journal.append(events.Opened(at=0, by="a", spec=samples.spec()))
    for at in range(30):
        journal.append(events.Aborted(at=at, by="a", reason="no answer"))
    cloud.calls.clear()
    assert Journal(journal.bucket, "run").refresh().events == journal.history.events
    assert cloud.calls["storage"] == 1


def test_a_low_limit_on_open_files_is_raised():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        Fleet(samples.cluster(hosts=256).hosts, "tpus", [""] * 256)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 3 * 256  # a tunnel takes two descriptors
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_housekeeping_keeps_the_latest_few_and_whatever_is_unsaved(tmp_path):
    paths = HostPaths(tmp_path)
    kinds = (paths.runs, paths.bundles, paths.envs, paths.root / "agent")
    for number in range(20):
        for folder in (kind / str(number) for kind in kinds):
            folder.mkdir(parents=True)
            os.utime(folder, (number, number))
    spares.path_of(paths, "18").mkdir(parents=True)
    (spare := spares.path_of(paths, "19")).mkdir()
    paths.unsaved.mkdir()
    (paths.unsaved / "2.1").touch()
    tidy = "import launcher.host.housekeeping as h; h.DELAY = 0; h.tidy(h.HostPaths(), '19', '0', '19')"
    env = {**os.environ, "HOME": str(tmp_path), "LAUNCHER_LOCAL": "1"}
    subprocess.run([sys.executable, "-c", tidy], cwd=CHECKOUT, env=env, check=True)
    latest = list(range(20 - housekeeping.KEPT, 20))
    left = [sorted(int(path.name) for path in kind.iterdir()) for kind in kinds]
    assert left == [[2, *latest], list(range(20 - 2 * housekeeping.KEPT, 20)), [0, *latest], latest]
    assert list(paths.spares.iterdir()) == [spare]


def test_the_program_of_a_tpu_stack_does_not_load_the_slow_compute_package():
    modules = ", ".join(f"pulumi_tpu_stacks.{name}" for name in ("program", "tpu", "limits", "metadata", "watcher"))
    code = f"import sys, {modules}; sys.exit('pulumi_gcp.compute.instance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
