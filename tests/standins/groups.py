"""Compute Engine's VMs from templates: single ones, groups in bulk mode, and groups that a resize request fills."""

import time
from collections import Counter
from datetime import datetime

from launcher.machines import catalog
from tests.standins import texts
from tests.standins.compute import ZONE, Vm, accelerator_of, check_boot_disk, validated
from tests.standins.project import NUMBER
from tests.standins.web import Refusal, route, timestamp

GROUP = ZONE + "/instanceGroupManagers/([^/]+)"


def _errors(failure):
    return {"error": {"errors": [{"code": failure[0], "message": failure[1]}]}} if failure else {}


class Group:
    def __init__(self, cloud, path, body, template):
        self.cloud, self.path, self.body, self.template = cloud, path, body, template
        self.zone, self.name, self.created = path.split("/")[3], body["name"], time.time()
        self.size, self.is_bulk = body["targetSize"], "targetSizePolicy" in body
        self.topology = "ACTIVATING" if self.is_bulk else None  # also while it waits for capacity
        self.is_filling, self.failure, self.resize = False, None, None

    @property
    def vms(self):
        return [vm for vm in self.cloud.compute.vms.values() if vm.group is self]

    def resource(self):
        status = {"isStable": not self.is_filling}
        if self.is_bulk:
            status["bulkInstanceOperation"] = {
                "inProgress": self.is_filling,
                "lastProgressCheck": _errors(self.failure),
            }
        if self.topology:
            status["appliedAcceleratorTopologies"] = [{"state": self.topology}]
            status["currentInstanceStatuses"] = Counter(vm.state.lower() for vm in self.vms) or {"pending": self.size}
        live = {"targetSize": self.size, "status": status, "creationTimestamp": timestamp(self.created)}
        return validated("InstanceGroupManager", self.body | live)

    def fill(self, count):
        """All VMs or none. It tries for as long as the group exists, also when the quota is lacking."""
        cloud, accelerator = self.cloud, accelerator_of(self.template)

        def is_due():
            kind = cloud.refused_for(self.zone, accelerator)
            code, text = texts.COMPUTE[kind] if kind else (None, "")
            text = text.format(project=cloud.project, zone=self.zone, region=catalog.region_of(self.zone), type="")
            self.failure = (str(code), text) if kind else None
            return not kind or cloud.groups.groups.get(self.path) is not self

        cloud.wait_until(is_due)
        if cloud.groups.groups.get(self.path) is not self:
            return
        prefix = self.body["baseInstanceName"].removesuffix("###[1]")
        maker = {"created-by": f"projects/{NUMBER}/{self.path.split('/', 2)[2]}"}
        for number in range(1, count + 1):
            cloud.groups.add_vm(
                self.zone, f"{prefix}{number:03}", self.template, self.template["metadata"] | maker
            ).group = self
        self.size = count
        cloud.wait_until(lambda: not cloud.is_holding(self.zone))
        for vm in self.vms:
            vm.boot()
        self.topology, self.is_filling = self.topology and "ACTIVE", False
        if self.resize:
            self.resize["state"] = "SUCCEEDED"


class Groups:
    name = "compute"

    def __init__(self, cloud):
        self.cloud = cloud
        self.groups = {}  # path: Group

    def _declared(self, path, kind):
        found, inputs = self.cloud.resources.declared.get(path, (None, None))
        if found != kind:
            raise Refusal(404, f"The resource '{path}' was not found")
        return inputs

    def _template(self, request, zone, path, *permissions):
        template = self._declared(path, "InstanceTemplate")
        for permission in ("instances.create", "instanceTemplates.useReadOnly", "subnetworks.use", *permissions):
            self.cloud.iam.require(request, f"compute.{permission}", path)
        self.cloud.iam.require_use_of(request, template["serviceAccount"]["email"])
        self.cloud.check_attachments(template["networkInterfaces"][0]["subnetwork"], zone)
        check_boot_disk(template["machineType"], template["disks"][0]["diskType"])
        if template["scheduling"]["onHostMaintenance"] != "TERMINATE":
            raise Refusal(400, "Invalid value for field 'scheduling.onHostMaintenance'.")
        return template

    def add_vm(self, zone, name, template, metadata):
        compute, path = self.cloud.compute, f"projects/{self.cloud.project}/zones/{zone}/instances/{name}"
        disk = {"source": compute.add_disk(zone, name, template["disks"][0]["diskSizeGb"]), "autoDelete": True}
        inputs = template | {"name": name, "zone": zone, "bootDisk": disk, "metadata": metadata}
        vm = compute.vms[path] = Vm(self.cloud, path, inputs)
        return vm

    def insert_single(self, request, zone, template_path, asked):
        """A flex-start VM waits as PENDING, and its operation with it. Any other is refused in a full zone."""
        cloud, compute, template = self.cloud, self.cloud.compute, self._template(request, zone, template_path)
        if any(vm.name == asked["name"] and vm.zone == zone for vm in compute.vms.values()):
            raise Refusal(409, f"The resource '{asked['name']}' already exists")
        seconds, accelerator = (
            asked.get("params", {}).get("requestValidForDuration", {}).get("seconds"),
            accelerator_of(template),
        )
        if seconds and not (90 <= seconds <= 7200 and template["scheduling"]["provisioningModel"] == "FLEX_START"):
            raise Refusal(400, "Invalid value for field 'resource.params.requestValidForDuration'.")
        threads = asked.get("advancedMachineFeatures", {}).get("threadsPerCore")
        if template["machineType"] == "ct6e-standard-8t" and threads != 1:
            raise Refusal(400, "Invalid value for field 'resource.advancedMachineFeatures.threadsPerCore'.")
        if not seconds and (failure := compute.refusal(zone, template["machineType"], accelerator)):
            return compute.record(None, "insert", failure)
        vm = self.add_vm(zone, asked["name"], template, {it["key"]: it["value"] for it in asked["metadata"]["items"]})
        vm.state, vm.valid_until = "PENDING", seconds and time.time() + seconds
        operation = vm.operation = compute.record(vm, "insert")
        operation["status"] = "RUNNING"

        def work():
            cloud.wait_until(lambda: not cloud.is_full(zone, accelerator) or compute.vms.get(vm.path) is not vm)
            if compute.vms.get(vm.path) is vm:
                vm.state = "STAGING"
                cloud.wait_until(lambda: not cloud.is_holding(zone))
            if compute.vms.get(vm.path) is vm:
                vm.boot()
            operation["status"] = "DONE"

        cloud.later(0, work)
        return operation

    def lose(self, vm):
        """What a preemption leaves: of a pod, a FAILED group with all its VMs stopped, and of a single VM nothing."""
        for member in vm.group.vms if vm.group else ():
            member.halt()
            vm.group.topology = "FAILED"
        if not vm.group:
            self.cloud.compute.remove(vm)

    def break_down(self, group):
        """A hardware fault. `heal` ends it."""
        group.topology = "REACTIVATING"
        for vm in group.vms:
            self.cloud.guests.halt(vm.guests, keep_disks=True)
            vm.enter("REPAIRING")

    def heal(self, group):
        for vm in group.vms:
            vm.boot()
        group.topology = "ACTIVE"

    def expire(self, now):
        for vm in list(self.cloud.compute.vms.values()):
            seconds = vm.scheduling.get("maxRunDuration", {}).get("seconds")
            if vm.state == "PENDING" and (vm.valid_until or now + 1) <= now:
                self.cloud.compute.remove(vm)
                vm.operation |= _errors(texts.COMPUTE["capacity"])
            elif (
                seconds
                and vm.state == "RUNNING"
                and datetime.fromisoformat(vm.times["lastStartTimestamp"]).timestamp() + seconds <= now
            ):
                self.cloud.compute.remove(vm)
                if vm.group:
                    vm.group.size -= 1

    def _get(self, request, verb):
        path = "/".join(request.path.split("/")[3:9])
        self.cloud.iam.require(request, f"compute.instanceGroupManagers.{verb}", path)
        if path not in self.groups:
            raise Refusal(404, f"The resource '{path}' was not found")
        return self.groups[path]

    @route("POST", ZONE + "/instanceGroupManagers")
    def insert_group(self, request, project, zone):
        body = validated("InstanceGroupManager", request.json)
        path = f"projects/{project}/zones/{zone}/instanceGroupManagers/{body['name']}"
        needed = ["instanceGroupManagers.create", "instanceGroups.create"]
        template = self._template(request, zone, body["versions"][0]["instanceTemplate"], *needed)
        if path in self.groups:
            raise Refusal(409, f"The resource '{path}' already exists")
        if len(body["baseInstanceName"].partition("-#")[0]) > 52:
            raise Refusal(400, "Invalid value for field 'resource.baseInstanceName'.")
        group = Group(self.cloud, path, body, template)
        if group.is_bulk:
            self.cloud.iam.require(request, "compute.resourcePolicies.use", path)
            policy = self._declared(body["resourcePolicies"]["workloadPolicy"], "ResourcePolicy")["workloadPolicy"]
            chips = 1
            for side in policy["acceleratorTopology"].split("x"):
                chips *= int(side)
            if chips != 4 * group.size or template["scheduling"].get("instanceTerminationAction") == (
                "DELETE" if template["scheduling"]["provisioningModel"] == "SPOT" else "STOP"
            ):
                raise Refusal(400, "Invalid value for field 'resource.targetSize' or 'instanceTerminationAction'.")
            group.is_filling = True
            self.cloud.later(0, lambda: group.fill(group.size))
        self.groups[path] = group
        return self.cloud.compute.record(None, "insert")

    @route("GET DELETE", GROUP)
    def group(self, request, *_):
        group = self._get(request, request.method.lower())
        if request.method == "GET":
            return group.resource()
        self.cloud.check_deletable()
        for vm in group.vms:
            self.cloud.compute.remove(vm)
        del self.groups[group.path]
        return self.cloud.compute.record(None, "delete")

    @route("POST", GROUP + "/resizeRequests")
    def insert_resize(self, request, *_):
        group, body = self._get(request, "update"), validated("InstanceGroupManagerResizeRequest", request.json)
        if group.is_bulk or group.body["instanceLifecyclePolicy"]["defaultActionOnFailure"] != "DO_NOTHING":
            raise Refusal(400, "Resize requests need a group of GPU VMs with repairs turned off.")
        group.resize = body | {"state": "ACCEPTED"}
        self.cloud.later(0, lambda: group.fill(body["resizeBy"]))
        return self.cloud.compute.record(None, "insert")

    @route("GET", GROUP + "/resizeRequests/([^/]+)")
    def resize(self, request, project, zone, group, name):
        group = self._get(request, "get")
        if not group.resize or group.resize["name"] != name:
            raise Refusal(404, f"The resource '{name}' was not found")
        return group.resize | {"status": {"lastAttempt": _errors(group.failure)}}
