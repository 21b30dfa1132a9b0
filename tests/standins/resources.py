"""What Pulumi's Google provider does with each resource. provider.py passes the engine's calls here."""

import re
import time

from tests.standins.compute import LINK
from tests.standins.project import NUMBER
from tests.standins.web import Refusal, route

IDS = {
    "V2Vm": "projects/{project}/locations/{zone}/nodes/{name}",
    "Instance": "projects/{project}/zones/{zone}/instances/{name}",
    "Disk": "projects/{project}/zones/{zone}/disks/{name}",
    "InstanceTemplate": "projects/{project}/global/instanceTemplates/{name}",
    "ResourcePolicy": "projects/{project}/regions/{region}/resourcePolicies/{name}",
    "Network": "projects/{project}/global/networks/{name}",
    "Firewall": "projects/{project}/global/firewalls/{name}",
    "Subnetwork": "projects/{project}/regions/{region}/subnetworks/{name}",
    "Router": "projects/{project}/regions/{region}/routers/{name}",
    "RouterNat": "{project}/{region}/{router}/{name}",
    "Job": "projects/{project}/locations/{region}/jobs/{name}",
    "RunJob": "projects/{project}/locations/{location}/jobs/{name}",
    "Workflow": "projects/{project}/locations/{region}/workflows/{name}",
    "Account": "projects/{project}/serviceAccounts/{accountId}@{project}.iam.gserviceaccount.com",
    "IAMCustomRole": "projects/{project}/roles/{roleId}",
    "Secret": "projects/{project}/secrets/{secretId}",
    "Bucket": "{name}",
    "Service": "{project}/{service}",
    "ServiceIdentity": "projects/{project}/services/{service}",
    "WorkloadIdentityPool": f"projects/{NUMBER}/locations/global/workloadIdentityPools/{{workloadIdentityPoolId}}",
    "WorkloadIdentityPoolProvider": f"projects/{NUMBER}/locations/global/workloadIdentityPools/"
    "{workloadIdentityPoolId}/providers/{workloadIdentityPoolProviderId}",
}
# The inputs that change in place. A change to any other replaces the resource.
IN_PLACE = {
    "V2Vm": "description labels metadata tags dataDisks",
    "Instance": "labels metadata tags attachedDisks desiredStatus machineType serviceAccount networkInterfaces",
    "Disk": "labels size",
    "Firewall": "sourceRanges sourceTags targetTags allows",
    "Job": "schedule httpTarget retryConfig",
    "RunJob": "template labels",
    "Workflow": "sourceContents labels description",
    "Account": "displayName",
    "IAMCustomRole": "permissions",
    "WorkloadIdentityPoolProvider": "attributeCondition",
    "Secret": "labels",
    "Bucket": "labels softDeletePolicy lifecycleRules",
}
NODE_FIELDS = ("acceleratorType", "runtimeVersion", "schedulingConfig", "networkConfig", "labels", "metadata", "tags")
AGENT_DOMAINS = {"tpu": "cloud-tpu", "workflows": "gcp-sa-workflows", "run": "serverless-robot-prod"}
PROVIDERS_LABEL = {"goog-pulumi-provisioned": "true"}


class Failed(Exception):
    pass


def _grant(kind, inputs):
    if kind == "BucketIAMMember":
        limited = re.findall(
            r'resource\.name\.startsWith\("(.+?)"\)', inputs.get("condition", {}).get("expression", "")
        )
        scope = tuple(limited) or (f"projects/_/buckets/{inputs['bucket']}/",)
    else:
        scope = (f"secrets/{inputs['secretId']}/" if kind == "SecretIamMember" else inputs.get("serviceAccountId", ""),)
    return inputs["member"], inputs["role"], scope


def _changes(old, new):
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from ((key, f'{key}["{k}"]') for k in before.keys() | after.keys() if before.get(k) != after.get(k))
        elif before != after:
            yield key, key


class Resources:
    name = "pulumi"

    def __init__(self, cloud):
        self.cloud = cloud
        self.declared = {}  # id: (kind, inputs)
        self.failing = set()  # kinds that cannot be created
        self.history = []  # (create, update or delete; kind; id)

    @route("POST", r"/pulumi/(diff|create|read|update|delete|invoke)")
    def call(self, request, verb):
        asked = request.json
        package, _, kind = asked.pop("type").rpartition(":")
        kind = "RunJob" if package.endswith("gcp:cloudrunv2/job") else kind
        try:
            if verb != "diff":
                self.cloud.check_service({"V2Vm": "tpu", "Instance": "compute", "getSecret": "secretmanager"}.get(kind))
            return getattr(self, verb)(kind, **asked)
        except Refusal as refusal:
            doing = {"create": "creating", "update": "updating", "delete": "deleting"}.get(verb, "reading")
            return {"error": f"Error {doing} {kind.removeprefix('V2')}: googleapi: Error {refusal.code}: {refusal}"}
        except Failed as failure:
            return {"error": str(failure)}

    def diff(self, kind, old, new):
        in_place = IN_PLACE.get(kind, "").split()
        return {
            "changes": [{"key": key, "path": path, "replaces": key not in in_place} for key, path in _changes(old, new)]
        }

    def create(self, kind, inputs):
        cloud = self.cloud
        name = IDS[kind].format(**inputs) if kind in IDS else repr(_grant(kind, inputs))
        if (
            kind in IDS
            and name in self.declared
            and kind not in ("Service", "ServiceIdentity", "V2Vm", "Instance", "Disk", "Secret")
        ):
            raise Refusal(409, f"The resource '{name}' already exists")
        if kind in self.failing:
            raise Refusal(403, f"Permission denied to create a {kind}")
        self.history.append(("create", kind, name))
        before, self.declared[name] = self.declared.get(name), (kind, inputs)
        try:
            if kind == "V2Vm":
                self._create_node(name, inputs)
            elif kind == "Instance" and (failure := cloud.compute.create(name, inputs)):
                raise Failed(f"Error waiting for instance to create: {failure[1]} ({failure[0]})")
            elif kind == "Disk":
                made = (inputs[key] for key in ("zone", "name", "size", "type"))
                cloud.compute.add_disk(*made, labels=inputs.get("labels", {}))
            elif kind == "Bucket":
                uniform, labels = inputs.get("uniformBucketLevelAccess"), inputs.get("labels")
                cloud.storage.add_bucket(name, inputs["location"], uniform=uniform, labels=labels)
            elif kind == "Secret":
                cloud.secrets.add(inputs["secretId"], labels=inputs.get("labels"))
            elif kind == "Job":
                cloud.scheduler.admit_job()
            elif kind == "RunJob":
                cloud.run.check(inputs)
            elif kind == "Service":
                cloud.disabled.discard(inputs["service"].partition(".")[0])
            elif kind not in IDS:
                cloud.iam.grants.append(_grant(kind, inputs))
        except (Refusal, Failed):
            self.declared.pop(name, None)
            self.declared |= {name: before} if before else {}
            raise
        self._keep(kind, name, inputs)
        return self.read(kind, name)

    def _create_node(self, name, inputs):
        body = {key: value for key, value in inputs.items() if key not in ("name", "zone", "project")}
        body["serviceAccount"] = {"email": body["serviceAccount"]["email"], "scope": body["serviceAccount"]["scopes"]}
        operation = self.cloud.tpus.create(name, body)
        self.cloud.wait_until(lambda: operation["done"])
        if error := operation.get("error"):
            said = f"Error code {error['code']}, message: {error['message']}"
            raise Failed(f"Error waiting to create Vm: Error waiting for Creating Vm: {said}")

    def _keep(self, kind, name, inputs):
        self.declared[name] = (kind, inputs)
        if kind == "Job":
            self.cloud.scheduler.jobs[name], self.cloud.scheduler.looked[name] = inputs, time.time()
        elif kind == "RunJob":
            self.cloud.run.jobs[name] = inputs
        elif kind == "Workflow":
            self.cloud.scheduler.workflows[name] = inputs
        elif kind == "IAMCustomRole":
            self.cloud.iam.roles[name] = set(inputs["permissions"])

    def read(self, kind, id):
        """The inputs as they are now, and the outputs. Nothing at all if the resource is gone."""
        cloud, inputs, computed = self.cloud, self.declared.get(id, (kind, None))[1], {}
        if kind == "V2Vm":
            if id not in cloud.tpus.nodes:
                return {}
            node = cloud.tpus.nodes[id]
            live = {"project": cloud.project, "zone": node.zone, "name": node.name}
            inputs = (
                (inputs or {})
                | live
                | {
                    key: node.body[key]
                    for key in NODE_FIELDS
                    if key in node.body and (key in ("labels", "metadata") or not inputs)
                }
            )
            workers = [
                {
                    "ipAddress": one["ipAddress"],
                    "port": 8470,
                    "accessConfigs": [one.get("accessConfig", {"externalIp": ""})],
                }
                for one in node.resource()["networkEndpoints"]
            ]
            computed = {"state": node.state, "networkEndpoints": workers}
        elif kind == "Instance":
            if id not in cloud.compute.vms:
                return {}
            vm = cloud.compute.vms[id]
            inputs = vm.inputs | {"metadata": vm.metadata, "desiredStatus": vm.state}
            access = [{"natIp": one.get("natIP", "")} for one in vm.resource()["networkInterfaces"][0]["accessConfigs"]]
            computed = {
                "currentStatus": vm.state,
                "networkInterfaces": [{"networkIp": "127.0.0.1", "accessConfigs": access}],
            }
        elif kind == "Disk":
            if (disk := cloud.compute.disks.get(id)) is None:
                return {}
            live = {"project": cloud.project, "zone": id.split("/")[3], "name": disk["name"]}
            live["type"] = disk["type"].rpartition("/")[2]
            inputs = inputs or live | {"size": int(disk["sizeGb"]), "description": disk.get("description")}
        elif inputs is None:
            return {}
        elif (kind == "Job" and id not in cloud.scheduler.jobs) or (
            kind not in IDS and _grant(kind, inputs) not in cloud.iam.grants
        ):
            del self.declared[id]  # someone has removed it by hand
            return {}
        elif kind == "Account":
            computed = {"email": id.rpartition("/")[2], "member": f"serviceAccount:{id.rpartition('/')[2]}"}
        elif kind == "ServiceIdentity":
            domain = AGENT_DOMAINS[inputs["service"].partition(".")[0]]
            computed = {"email": f"service-{NUMBER}@{domain}.iam.gserviceaccount.com"}
        if id not in self.declared:  # Google's provider imports a resource without its labels
            inputs = {key: value for key, value in inputs.items() if key != "labels"}
        if "labels" in inputs:  # the SDK marks both as secrets, so every cloud stack's state holds ciphertext
            computed |= dict.fromkeys(("effectiveLabels", "pulumiLabels"), inputs["labels"] | PROVIDERS_LABEL)
        return {"id": id, "inputs": inputs, "outputs": {"name": id, "selfLink": LINK + id} | inputs | computed}

    def update(self, kind, id, old, new):
        cloud = self.cloud
        if not self.read(kind, id):
            raise Refusal(404, f"Resource '{id}' was not found")
        self.history.append(("update", kind, id))
        changed = {key: new.get(key) for key, _ in _changes(old, new)}
        if kind == "V2Vm":
            cloud.tpus.update(cloud.tpus.nodes[id], changed)
        elif kind == "Instance":
            vm = cloud.compute.vms[id]
            vm.inputs, vm.metadata = new, changed.get("metadata", vm.metadata)
            vm.guests[0].take_keys()
            if changed.get("desiredStatus") == "RUNNING" and vm.state != "RUNNING":
                if failure := cloud.compute.refusal(vm.zone, new["machineType"]):
                    raise Failed(f"Error waiting for starting instance: {failure[1]} ({failure[0]})")
                vm.boot()
        elif kind == "Disk":
            cloud.compute.disks[id] |= {"labels": new["labels"], "sizeGb": str(int(new["size"]))}
        self._keep(kind, id, new)
        return self.read(kind, id)

    def delete(self, kind, id):
        cloud, inputs = self.cloud, self.declared.get(id, (kind, {}))[1]
        if kind == "V2Vm" and id in cloud.tpus.nodes:
            cloud.check_deletable()
            cloud.tpus.remove(cloud.tpus.nodes[id])
        elif kind == "Instance" and id in cloud.compute.vms:
            cloud.compute.remove(cloud.compute.vms[id])
        elif kind == "Disk" and id in cloud.compute.disks:
            cloud.compute.remove_disk(id)
        elif user := next((it for it in cloud.groups.groups.values() if f"'{id}'" in str(it.body)), None):
            raise Refusal(400, f"The resource '{id}' is already being used by '{user.path}'")
        elif kind == "Bucket":
            if cloud.storage.blobs[id] and not inputs.get("forceDestroy"):
                raise Failed(
                    f"Error trying to delete bucket {id} containing objects without `force_destroy` set to true"
                )
            del cloud.storage.buckets[id]
        elif kind == "Secret":
            cloud.secrets.secrets.pop(inputs["secretId"], None)
        elif kind == "RunJob":
            if inputs.get("deletionProtection", True):
                raise Failed("cannot destroy job without setting deletion_protection=false")
            cloud.run.remove(id)
        elif kind == "Service" and inputs.get("disableOnDestroy"):
            cloud.disabled.add(inputs["service"].partition(".")[0])
        elif kind not in IDS and inputs and _grant(kind, inputs) in cloud.iam.grants:
            cloud.iam.grants.remove(_grant(kind, inputs))
        cloud.scheduler.jobs.pop(id, None)
        cloud.scheduler.workflows.pop(id, None)
        self.declared.pop(id, None)
        self.history.append(("delete", kind, id))
        return {}

    def invoke(self, kind, args):
        cloud = self.cloud
        if kind == "getBucket" and (bucket := cloud.storage.buckets.get(args["name"])):
            found = {"location": bucket["location"], "uniformBucketLevelAccess": bool(bucket.get("uniform"))}
            found["labels"] = bucket.get("labels") or {}
        elif kind == "getSecret" and (secret := cloud.secrets.secrets.get(args["secretId"])):
            found = {"name": secret["name"], "labels": secret["labels"]}
        elif kind == "getDisk" and (disk := cloud.compute.disks.get(IDS["Disk"].format(**args))):
            found = {"lastAttachTimestamp": disk.get("lastAttachTimestamp", "")}
        else:
            raise Refusal(404, f"The resource {args} was not found, notFound")
        return {"outputs": args | found}
