import pytest

from launcher.base_output import Base
from launcher.cluster import Lease
from launcher.google import api
from launcher.machines.cloud import cloud_machines
from launcher.machines.config import parse
from launcher.machines.planned import planned_cluster


@pytest.mark.parametrize(("accelerator", "features"), [("v6e-8", {"threadsPerCore": 1}), ("v6e-4", None)])
def test_only_a_vm_with_eight_chips_asks_for_one_thread_per_core(monkeypatch, accelerator, features):
    config, sent = parse({"accelerator": accelerator, "api": "compute"}), []
    base = Base(project="p", region="us-central1", store="gs://bucket")
    machines = cloud_machines(planned_cluster(config, "lab", "owner", Lease(id="1", opened=0), base, config.zones[0]))
    monkeypatch.setattr(api, "send", lambda *call, **_: sent.append(call[3]) or {"name": "operation"})
    machines.submit(machines.parts()[0], machines.request(config, base), {})
    assert [body.get("advancedMachineFeatures") for body in sent] == [features]
