"""For quick tests in this process: a stand-in with no sshd, and machines put into it without Pulumi."""

import time

import pytest

from launcher.bucket import open_bucket
from launcher.cluster import Cluster, Host, Lease
from launcher.common import naming
from launcher.google import api
from launcher.machines import catalog
from tests.standins.cloud import Cloud

OWNER = "0123abcd"
WORKER = "worker@stand-in.iam.gserviceaccount.com"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    with Cloud(tmp_path / "cloud", real_hosts=False) as made:
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(api, "RETRY", lambda call: call)
        yield made
    open_bucket.cache_clear()


def plant(cloud, accelerator, *, stack="lab", owner=OWNER, zone=None, hosts=1, spot=True, queued=False, metadata=None):
    """Machines as a stack would have made them, and that stack's cluster."""
    shape = catalog.shape(accelerator)
    shape = shape.times(hosts) if shape.kind == "gpu" else shape
    zone, name = zone or shape.zones[0], naming.machine_name(stack, owner)
    labels = naming.labels(stack, owner) | {naming.ACCELERATOR_LABEL: shape.accelerator}
    common = {"labels": labels, "metadata": metadata or {}, "serviceAccount": {"email": WORKER}}
    names = [naming.vm_name(name, index) for index in range(shape.hosts)]
    with cloud.lock:
        if shape.kind == "gpu":
            for vm in names:
                inputs = {
                    "name": vm,
                    "zone": zone,
                    "machineType": shape.machine_type,
                    "bootDisk": {"source": cloud.compute.add_disk(zone, vm, 146, labels=labels)},
                    "networkInterfaces": [{"accessConfigs": [{}]}],
                    "scheduling": {"provisioningModel": "SPOT" if spot else "STANDARD"},
                }
                cloud.compute.create(f"projects/{cloud.project}/zones/{zone}/instances/{vm}", inputs | common)
        else:
            place = f"projects/{cloud.project}/locations/{zone}"
            body = {"acceleratorType": shape.accelerator, "networkConfig": {"enableExternalIps": True}, **common}
            body["schedulingConfig"] = {"spot": spot}
            if queued:
                path = body["queuedResource"] = f"{place}/queuedResources/{name}"
                tpu = {"nodeSpec": [{"node": {"labels": labels}}]}
                cloud.tpus.requests[path] = {"name": path, "tpu": tpu, "state": {"state": "ACTIVE"}}
            operation = cloud.tpus.create(f"{place}/nodes/{name}", body)
            cloud.wait_until(lambda: operation["done"])
    return Cluster(
        stack=stack,
        owner=owner,
        lease=Lease(id="1", opened=time.time()),
        kind=shape.kind,
        accelerator=shape.accelerator,
        name=name,
        hosts=tuple(Host(index=i, name=vm, address="stale", internal_address="stale") for i, vm in enumerate(names)),
        devices=shape.devices,
        user="tpus",
        store="gs://bucket",
        vault=f"projects/{cloud.project}",
        price=catalog.price(shape, catalog.region_of(zone), spot),
        project=cloud.project,
        zone=zone,
        spot=spot,
        queued=queued,
    )
