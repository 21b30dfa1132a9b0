"""What the launcher learns from the events of the real engine, for small programs."""

import logging
import sys

import pytest

from launcher.common.progress import log
from launcher.pulumi.errors import PulumiFailed
from launcher.pulumi.updates import Change, Updates
from tests.standins.cloud import Cloud
from tests.support.rig import Rig, wait_for

pytestmark = pytest.mark.e2e

BUCKET = """
import pulumi, pulumi_gcp as gcp
pulumi.log.warn("a warning")
options = pulumi.ResourceOptions(parent=pulumi.ComponentResource("test:index:Group", "group"), import_={imported!r})
gcp.storage.Bucket("data", name={name!r}, location={location!r}, opts=options)
"""
SLOW = """
import pathlib, time, pulumi
(began := pathlib.Path("began")).touch()
while began.exists():
    time.sleep(0.05)
pulumi.export("done", True)
"""
OWNER = """
import pulumi
from launcher.project.root import Project
from launcher.pulumi.backend import Backend
pulumi.export("owner", Backend.of(Project.find()).owner("local"))
"""
FAILING_PROVIDER = """
from pulumi.dynamic import Resource, ResourceProvider
from launcher.common.errors import UsageError
class Provider(ResourceProvider):
    def create(self, props):
        print("tpus: Waiting for a place", flush=True)
        raise UsageError("It is full.\\nTry later.")
class Thing(Resource): pass
Thing(Provider(), "thing", {})
"""


@pytest.fixture
def cloud(tmp_path):
    with Cloud(tmp_path / "cloud", real_hosts=False) as cloud:
        yield cloud


@pytest.fixture
def program(tmp_path, cloud, monkeypatch, caplog):
    """Takes a Pulumi program's source, and returns the updates of a stack that runs it."""
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.INFO, log.name)
    with Rig(tmp_path / "rig", cloud.env) as rig, rig.active():
        rig.create("local")

        def use(source):
            (rig.root / "infra/__main__.py").write_text(source)
            return Updates(rig.stack(), {"config": {}})

        yield use


def test_a_components_child_is_previewed_and_reported_by_its_own_type(program, caplog):
    updates = program(BUCKET.format(name="new", location="US", imported=None))
    updates.up({})
    assert caplog.messages == ["a warning", "  created Bucket data"]
    assert program(BUCKET.format(name="new", location="EU", imported=None)).preview() == [
        Change(action="replace", type="gcp:storage/bucket:Bucket", name="data", properties=("location",))
    ]


def test_a_failure_names_its_resource(program):
    updates = program(BUCKET.format(name="old", location="EU", imported="old").replace('"data"', '"adopted"'))
    with pytest.raises(PulumiFailed, match="failed at Bucket adopted"):
        updates.up({})


def test_the_reason_is_our_providers_message_without_its_traceback(program, caplog):
    with pytest.raises(PulumiFailed) as failure:
        program(FAILING_PROVIDER).up({})
    assert (failure.value.reason, caplog.messages) == ("It is full.\nTry later.", ["Waiting for a place"])


def test_a_mistake_in_the_program_is_the_reason_of_a_preview(program):
    with pytest.raises(PulumiFailed, match="SyntaxError"):
        program("def").preview()


def test_an_update_outlives_its_launcher_and_leaves_no_log(tmp_path):
    launch = "from launcher.pulumi.updates import *; from launcher.project.root import Project\n"
    launch += "Updates(PulumiStack(Project.find(), 'local'), {'config': {}}).up({})"
    (scratch := tmp_path / "tmp").mkdir()
    with Rig(tmp_path / "rig") as rig, rig.active():
        rig.create("local")
        (rig.root / "infra/__main__.py").write_text(SLOW)
        launcher = rig.popen(sys.executable, "-c", launch, env={"TMPDIR": str(scratch)})
        wait_for((rig.root / "infra/began").exists)
        launcher.kill()
        launcher.communicate()
        (rig.root / "infra/began").unlink()
        wait_for(lambda: not list(rig.state.glob(".pulumi/locks/**/*.json")))
        assert rig.outputs("local") == {"done": True}
    assert not [file for file in scratch.rglob("*") if file.is_file() and b"preludeEvent" in file.read_bytes()]


def test_the_program_learns_the_login_from_pulumi(tmp_path):
    with Rig(tmp_path) as rig, rig.active():
        rig.create("local")
        (rig.root / "infra/__main__.py").write_text(OWNER)
        rig.pulumi("login", rig.env.pop("PULUMI_BACKEND_URL"))
        rig.up()
        assert rig.outputs("local") == {"owner": rig.stack().owner}


def test_the_reason_is_the_providers_own_words():
    failure = PulumiFailed("up", "1 error occurred:\n\t* Error code 8: no more capacity\n\n", "update failed")
    assert failure.reason == "Error code 8: no more capacity"
