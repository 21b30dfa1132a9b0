"""The hosts' side of copy, sync, reset and exec, without SSH."""

import json
import os
import stat
import subprocess
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.host import holders, processes, transfer, wire
from launcher.host.errors import HostError
from launcher.project import left_out
from launcher.project.tree import scan
from tests.support.rig import CHECKOUT


def source(name, is_folder, folders=()):
    return transfer.Source(f"/from/{name}", name, stat.S_IFDIR if is_folder else stat.S_IFREG, [], list(folders), 1, 1)


@pytest.mark.parametrize(
    ("given", "target", "complaint"),
    [
        (source("a", True), "file", "file cannot be made a folder"),
        (source("a", False), "file/", "file cannot be made a folder"),
        (source("", True, ["file"]), ".", "file cannot be made a folder"),
        (source("link", True), ".", "link is a link"),
        (source("", True, ["link"]), ".", "link is a link"),
        (source("folder", False), ".", "folder is a folder"),
    ],
)
def test_a_copy_does_not_delete_what_is_in_its_way(tmp_path, given, target, complaint):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("folder")
    with pytest.raises(HostError, match=complaint):
        transfer.destination([given], f"{tmp_path}/{target}")


@pytest.mark.parametrize(
    ("sources", "target", "expected"),
    [
        ([("a", False)], "new", ("", ["new"])),
        ([("a", False)], "new/", ("new", ["a"])),
        ([("a", False)], "data", ("data", ["a"])),
        ([("d", True)], "new", ("new", [""])),
        ([("d", True)], "data", ("data", ["d"])),
        ([("data", True)], "data", ("data", [""])),
        ([("data", True)], "data/", ("data", ["data"])),
        ([("a", False), ("d", True)], "new", ("new", ["a", "d"])),
    ],
)
def test_where_a_copy_lands(tmp_path, sources, target, expected):
    (tmp_path / "data").mkdir()
    found = transfer.destination([source(*each) for each in sources], f"{tmp_path}/{target}")
    assert found == (str(tmp_path / expected[0]), expected[1])


PATHS = ["a.log", "out/a.log", "out/b.py", "src/out/c.py", "src/d.log", "src/e.py", ".env"]
LINES = st.lists(
    st.sampled_from(["*.log", "out/", "/out", "!a.log", "!out/b.py", "src/*", "!*.py", "!.env"]), max_size=3
)


@given(git=LINES, inner=LINES, own=LINES)
def test_delete_spares_exactly_what_a_sync_would_leave_out(tmp_path_factory, git, inner, own):
    root = tmp_path_factory.mktemp("project")
    for path in PATHS:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    for name, lines in ((".gitignore", git), ("src/.gitignore", inner), (".tpusignore", own)):
        (root / name).write_text("\n".join(lines))
    assert left_out.excluded(root, PATHS) == set(PATHS) - scan(root, 1e6).entries.keys()


def test_holders_are_those_with_a_device_open(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PROC", str(tmp_path))
    monkeypatch.delenv("LAUNCHER_LOCAL_HOST", raising=False)
    table = {
        10: ("python", "/dev/accel0", b"A=1\0LAUNCHER_COORDINATOR=x\0"),
        11: ("odd) name", "/dev/vfio/3", b"NOT_LAUNCHER_COORDINATOR=x\0"),
        12: ("nvidia-persiste", "/dev/nvidia0", b""),
        13: ("nvidia-smi", "/dev/nvidiactl", b""),
    }
    for pid, (name, device, environ) in table.items():
        (folder := tmp_path / str(pid) / "fd").mkdir(parents=True)
        (folder / "3").symlink_to(device)
        (folder.parent / "stat").write_text(f"{pid} ({name}) S" + " 0" * 18 + " 777" + " 0" * 12)
        (folder.parent / "cmdline").write_bytes(b"python\0x.py\0")
        (folder.parent / "environ").write_bytes(environ)
    found = [(each["pid"], each["started"], each["ours"], each["devices"]) for each in holders.scan()]
    assert found == [(10, 777, True, ["/dev/accel0"]), (11, 777, False, ["/dev/vfio/3"])]
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("that id belongs to a later process"))
    assert len(holders.end([[10, 776]])) == 2


def test_on_a_local_host_the_agents_helpers_hold_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PROC", str(tmp_path))
    monkeypatch.setenv("LAUNCHER_LOCAL_HOST", "/hosts/0")
    table = {  # by process id: its session and its command
        "self": (9, "python3 -IS /home/agent/1"),
        "10": (10, "python3 -IS /home/agent/1"),
        "11": (10, "tar -xzpf -"),
        "12": (10, "gzip -d"),
        "13": (13, "python train.py"),
        "14": (14, "sh -c read tpus-tunnel"),
    }
    for pid, (session, command) in table.items():
        (folder := tmp_path / pid).mkdir()
        (folder / "stat").write_text(f"{pid} (name) S 1 {session} {session}" + " 0" * 15 + " 777" + " 0" * 12)
        (folder / "cmdline").write_text(command.replace(" ", "\0"))
        (folder / "limits").write_text("Max file locks 12345 unlimited locks")
    assert [each["command"] for each in holders.scan()] == ["python train.py"]


def test_the_script_for_sudo_lists_holders():
    argv = [sys.executable, "-ISB", "-c", holders.AS_ROOT, CHECKOUT / "launcher", "[]"]
    assert json.loads(subprocess.check_output(argv)) == holders.scan()


def test_a_sync_that_is_cut_off_changes_nothing(tmp_path):
    (tmp_path / "synced").mkdir()
    (tmp_path / "synced/old.py").write_text("old")
    program = "from launcher.host import mirror; mirror.update(None, 'tree', {'new.py': 'token'}, ['old.py'], [])"
    env, start = {**os.environ, "HOME": str(tmp_path)}, wire.frame(wire.STDIN, b"the start of an archive")
    said = subprocess.check_output([sys.executable, "-c", program], cwd=CHECKOUT, env=env, input=start)
    assert said == wire.frame(wire.FAILURE, b"the transfer was cut off")
    assert {each.name for each in tmp_path.rglob("*") if each.is_file()} == {"old.py", "synced.lock"}


def test_a_command_is_ended_when_the_launcher_goes_silent():
    program = (
        "import os; from launcher.host import command, workdir; command.SILENCE_TIMEOUT = 1;"
        "workdir.variables.update(os.environ);"
        "command.attached(['echo $$; exec sleep 9000'], {}, False)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=CHECKOUT, **pipes) as host:
        pid = int(next(wire.frames(host.stdout.read))[1])
        host.wait(30)
    assert not psutil.pid_exists(pid)
