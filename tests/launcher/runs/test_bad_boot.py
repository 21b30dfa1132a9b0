"""Which failures to start a job are blamed on the machine, so that a replacement is soon replaced in turn."""

from unittest import mock

import pytest

from launcher.common.errors import BrokenMachine, LauncherError
from launcher.host import machine
from launcher.host.errors import HostError
from launcher.runs.driver import StackDriver
from launcher.ssh.connection import Unreachable, WrongHostKey
from launcher.ssh.fleet import FleetError
from launcher.ssh.link import Refused
from tests.support import samples


def is_broken(folder, failure):
    driver = StackDriver(samples.cluster(store=str(folder)))
    driver.inspect = mock.Mock(side_effect=FleetError("Connecting", {1: failure}, 2))
    with pytest.raises(LauncherError, match="host 1") as raised:
        driver.prepare({})
    return isinstance(raised.value, BrokenMachine)


@pytest.mark.parametrize(
    ("failure", "broken"),
    [(WrongHostKey("another key"), True), (Unreachable("no SSH"), False), (Refused("no such package"), False)],
)
def test_a_wrong_host_key_is_the_machines_fault_and_a_package_is_not(tmp_path, failure, broken):
    assert is_broken(tmp_path, failure) == broken


@pytest.mark.parametrize("failed", [True, False])
def test_the_hosts_words_for_a_failed_or_endless_boot_are_recognised(tmp_path, monkeypatch, failed):
    monkeypatch.setenv("LAUNCHER_BOOT_DIR", str(tmp_path))
    monkeypatch.setattr(machine, "BOOT_TIMEOUT", -1)
    if failed:
        (tmp_path / "failed").write_text("no driver")
    with pytest.raises(HostError) as said:
        machine.wait_for_boot("tpu")
    assert is_broken(tmp_path, Refused(str(said.value)))
