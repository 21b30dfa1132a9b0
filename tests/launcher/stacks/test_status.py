import time

from launcher.bucket import open_bucket
from launcher.cluster import MachineState, Observed
from launcher.cost import ledger
from launcher.stacks import status
from tests.standins.fixtures import plant


def test_a_look_from_before_a_recovery_does_not_stop_the_meter(cloud):
    cluster = plant(cloud, "v4-8")
    cloud.storage.add_bucket(cluster.store.removeprefix("gs://"))
    bucket = open_bucket(cluster.store)
    ledger.record(bucket, cluster, time.time() - 60, 1.0, "started")
    earlier = Observed(state=MachineState.PREEMPTED)
    assert status._recorded(cluster, earlier).state is MachineState.READY
    assert ledger.read(bucket)[-1].share == 1
    cloud.preempt()
    assert status._recorded(cluster, earlier).state is MachineState.PREEMPTED
    assert ledger.read(bucket)[-1].share == 0
