"""`preflight` for a machine that someone else made. It needs no rights beyond those to use the machine."""

from collections.abc import Iterator

from launcher.bucket import open_bucket
from launcher.cluster import Cluster, Lease
from launcher.common import clock
from launcher.common.errors import LauncherError
from launcher.machines.config import ComputeConfig
from launcher.machines.connect import connect
from launcher.machines.existing import ExistingMachine
from launcher.machines.planned import planned_cluster
from launcher.pulumi.stack import PulumiStack
from launcher.stacks import project_checks
from launcher.stacks.checks import Check, checked

OBJECT_PERMISSIONS = [f"storage.objects.{verb}" for verb in ("get", "list", "create", "update", "delete")]
WRITING_SCOPES = ("/cloud-platform", "/devstorage.read_write", "/devstorage.full_control")


def run_all(stack: PulumiStack, config: ComputeConfig) -> Iterator[Check]:
    """Up to the first that fails."""

    def machine() -> ExistingMachine:
        lease = Lease(id="preflight", opened=clock.now())
        return ExistingMachine(planned_cluster(config, stack.name, stack.owner, lease, stack.base(), config.zones[0]))

    probes = (
        project_checks.credentials,
        lambda: checked("your access to the bucket", lambda: _readable(stack.base().store)),
        lambda: checked(config.existing, lambda: f"it is {machine().check(config).detail} in {config.zones[0]}"),
        lambda: _machines_access(machine()),
    )
    for probe in probes:
        yield (check := probe())
        if not check.ok:
            return


def _readable(url: str) -> str:
    open_bucket(url).items("stacks/")
    return url


def _machines_access(machine: ExistingMachine) -> Check:
    """A host asks Google itself, since roles on the project or through a group count too. That adds your SSH key."""
    name, cluster = "its access to the bucket", machine.cluster
    try:
        account, scopes = machine.account(machine.described() or {})
        if not any(scope.endswith(WRITING_SCOPES) for scope in scopes):
            has = f"{account} only with the scopes {', '.join(scopes)}" if account and scopes else "no service account"
            fix = "Ask its owner to give it a service account with the scope cloud-platform."
            return Check(
                name=name, ok=False, detail=f"{cluster.name} cannot write to any bucket: it has {has}.", fix=fix
            )
        lacking = _lacking(cluster)
    except LauncherError as error:
        return project_checks.failed(name, error)
    if not lacking:
        return Check(name=name, ok=True, detail=f"{account} may read and write {cluster.store}")
    member = f"--member=serviceAccount:{account if '@' in account else 'NUMBER-compute@developer.gserviceaccount.com'}"
    fix = f"Run: gcloud storage buckets add-iam-policy-binding {cluster.store} {member} --role=roles/storage.objectUser"
    return Check(name=name, ok=False, detail=f"{account} lacks {', '.join(lacking)}.", fix=fix)


def _lacking(cluster: Cluster) -> list[str]:
    ask = {"store": cluster.store, "wanted": OBJECT_PERMISSIONS}
    fleet, (held,) = connect(cluster, lambda link: link.call("bucket_permissions", 120, **ask), hosts=[0])
    fleet.close()
    return [permission for permission in OBJECT_PERMISSIONS if permission not in held]
