"""A watcher's teardown, on the stand-in cloud."""

import pytest

from launcher.bucket import open_bucket
from launcher.common.errors import Unavailable
from launcher.cost import ledger
from launcher.machines import lifecycle
from launcher.runs.driver import StackDriver
from tests.standins.fixtures import plant


def test_a_teardown_while_the_bucket_is_down_deletes_the_machines_and_is_repeated_for_the_ledger(cloud, monkeypatch):
    cloud.storage.add_bucket("bucket")
    cluster, bucket = plant(cloud, "v6e-4"), open_bucket("gs://bucket")
    ledger.record(bucket, cluster, cluster.lease.opened, 1.0, "created")
    lifecycle.publish(cluster)

    def refuse(*_):
        raise Unavailable("The bucket gave no answer.")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(ledger, "read", refuse)
        StackDriver(cluster).release(destroy=True)
    assert cloud.machines == []
    StackDriver(cluster).release(destroy=True)
    assert (ledger.read(bucket)[-1].share, lifecycle.published(bucket.url, cluster.owner)) == (0, None)
