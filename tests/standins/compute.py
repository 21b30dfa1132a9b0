"""Compute Engine: instances, disks and their operations."""

import json
import random
import re
import shutil
import time

from launcher.machines import catalog, catalog_tables
from tests.standins import texts
from tests.standins.hosts import Guest
from tests.standins.web import Refusal, page_of, route, timestamp

ZONE = r"/compute/v1/projects/([^/]+)/zones/([^/]+)"
LINK = "https://www.googleapis.com/compute/v1/"


class Vm:
    """`inputs` are those of Pulumi's Instance."""

    def __init__(self, cloud, path, inputs):
        self.cloud, self.path, self.inputs = cloud, path, inputs
        self.zone, self.name = inputs["zone"], inputs["name"]
        self.id, self.created = random.randrange(1 << 62), time.time()
        self.metadata, self.fingerprint = dict(inputs.get("metadata", {})), 0
        self.account = inputs.get("serviceAccount", {}).get("email", "default@developer.gserviceaccount.com")
        self.scheduling = inputs.get("scheduling", {})
        self.disk = inputs["bootDisk"]["source"].removeprefix(LINK)
        self.state, self.times, self.group = "PROVISIONING", {}, None
        self.guests = [Guest(cloud, self, self.name, cloud.compute.disk_folder(self.disk))]

    def enter(self, state):
        self.state = state
        shapes = [shape for shape in catalog.shapes().values() if shape.machine_type == self.inputs["machineType"]]
        model, region = self.scheduling.get("provisioningModel"), catalog.region_of(self.zone)
        rate = (shapes and catalog.price(shapes[0], region, model == "SPOT", model == "FLEX_START").hourly) or 1.0
        self.cloud.meter.set(self.path, rate if state == "RUNNING" else None)
        if field := {"RUNNING": "lastStartTimestamp", "TERMINATED": "lastStopTimestamp"}.get(state):
            self.times[field] = timestamp(time.time() - self.cloud.age)

    def boot(self):
        (self.guests[0].ssh.folder / "port").unlink(missing_ok=True)  # a started VM gets a new address
        self.cloud.guests.boot(self.guests)
        self.enter("RUNNING")

    def halt(self):
        if self.state != "TERMINATED":
            self.cloud.guests.halt(self.guests, keep_disks=True)
            self.enter("TERMINATED")

    def resource(self, origin=None):
        inside, outside = self.guests[0].addresses(origin) if self.state == "RUNNING" else ("127.0.0.1", None)
        external = self.inputs["networkInterfaces"][0].get("accessConfigs")
        access = [{"natIP": outside} if outside else {}] if external else []
        items = [{"key": key, "value": value} for key, value in self.metadata.items()]
        return {
            "name": self.name,
            "id": str(self.id),
            "status": self.state,
            "creationTimestamp": timestamp(self.created),
            **self.times,
            "labels": self.inputs.get("labels", {}),
            "machineType": f"{LINK}{self.path.rsplit('/', 2)[0]}/machineTypes/{self.inputs['machineType']}",
            "serviceAccounts": [{"email": self.account, "scopes": self.inputs["serviceAccount"].get("scopes", [])}],
            "scheduling": self.scheduling,
            "metadata": {"fingerprint": str(self.fingerprint), "items": items},
            "networkInterfaces": [{"networkIP": inside, "accessConfigs": access}],
            "disks": [{"boot": True, "diskSizeGb": self.cloud.compute.disks[self.disk]["sizeGb"]}],
        }


def validated(kind, body):
    """The body, once Google's own message has read it. Unknown fields are refused."""
    from google.cloud import compute_v1  # which takes seconds

    try:
        getattr(compute_v1, kind).from_json(json.dumps(body))
    except Exception as error:
        raise Refusal(400, f"Invalid JSON payload received. {error}") from None
    return body


def check_boot_disk(machine_type, disk_type):
    if re.match("a3-ultragpu|a4|g4|ct6e|tpu7x", machine_type) and "hyperdisk" not in disk_type:
        raise Refusal(400, f"{disk_type.rpartition('/')[2]} disk type cannot be used by {machine_type} machine type.")


def accelerator_of(inputs):
    return inputs.get("labels", {}).get("tpu-stacks-accelerator")


def _matches(request, item):
    wanted = request.query.get("filter", "")
    if match := re.fullmatch(r"labels\.([-\w]+):\*", wanted):
        return match[1] in item.get("labels", {})
    if match := re.fullmatch(r'(labels\.)?([-\w]+) = "(.*)"', wanted):
        return (item.get("labels", {}) if match[1] else item).get(match[2]) == match[3]
    if match := re.fullmatch(r"name eq (.+)", wanted):
        return bool(re.fullmatch(match[1], item["name"]))
    if wanted:
        raise Refusal(400, f"Invalid value for field 'filter': '{wanted}'.")
    return True


class Compute:
    name = "compute"

    def __init__(self, cloud):
        self.cloud = cloud
        self.vms = {}  # path: Vm
        self.disks = {}  # path: resource
        self.operations = []
        self.unreachable = []
        self.project_metadata = {}
        self.disk_quota = None  # disks that may exist before a clone is refused

    def disk_folder(self, path):
        return self.cloud.folder / f"disk-{self.disks[path]['id']}"

    def add_disk(self, zone, name, size=100, kind="pd-balanced", **fields):
        path = f"projects/{self.cloud.project}/zones/{zone}/disks/{name}"
        if path in self.disks:
            raise Refusal(409, f"The resource '{path}' already exists")
        made = {"id": str(random.randrange(1 << 62)), "creationTimestamp": timestamp(time.time()), "status": "READY"}
        made["type"] = f"{LINK}{path.rsplit('/', 2)[0]}/diskTypes/{kind.rpartition('/')[2]}"
        self.disks[path] = {"name": name, "sizeGb": str(int(size)), **made, **fields}
        return path

    def _disk(self, path):
        users = [LINK + vm.path for vm in self.vms.values() if vm.disk == path]
        return self.disks[path] | {"selfLink": LINK + path, "users": users}

    def remove_disk(self, path):
        if self._disk(path)["users"]:
            raise Refusal(400, f"The disk resource '{path}' is already being used by '{self._disk(path)['users'][0]}'")
        self.cloud.guests.halt([Guest(self.cloud, None, path, self.disk_folder(path))], keep_disks=False)
        del self.disks[path]

    def record(self, vm, kind, failure=None):
        operation = {"name": f"operation-{len(self.operations)}", "status": "DONE", "operationType": kind}
        operation |= {"targetId": str(vm.id if vm else 0), "insertTime": timestamp(time.time())}
        if failure:
            operation["error"] = {"errors": [{"code": failure[0], "message": failure[1]}]}
        self.operations.append(operation)
        return operation

    def refusal(self, zone, machine_type, accelerator=None):
        if kind := self.cloud.refusal(zone, accelerator):
            code, text = texts.COMPUTE[kind]
            text = text.format(project=self.cloud.project, zone=zone, region=catalog.region_of(zone), type=machine_type)
            if isinstance(code, int):
                raise Refusal(code, text)
            return code, text
        return None

    def create(self, path, inputs):
        """Returns (code, text) if the operation fails."""
        if path in self.vms:
            raise Refusal(409, f"The resource '{path}' already exists, alreadyExists")
        self.cloud.check_attachments(inputs["networkInterfaces"][0].get("subnetwork"), inputs["zone"])
        check_boot_disk(inputs["machineType"], self.disks[inputs["bootDisk"]["source"].removeprefix(LINK)]["type"])
        if failure := self.refusal(inputs["zone"], inputs["machineType"], accelerator_of(inputs)):
            return failure
        vm = self.vms[path] = Vm(self.cloud, path, inputs)
        self.cloud.wait_until(lambda: not self.cloud.holding)
        return vm.boot() if vm.state == "PROVISIONING" else None

    def remove(self, vm):
        self.cloud.check_deletable()
        vm.halt()
        del self.vms[vm.path]
        if vm.inputs["bootDisk"].get("autoDelete"):
            self.remove_disk(vm.disk)

    def _require(self, request, *permissions):
        for permission in permissions:
            self.cloud.iam.require(request, f"compute.{permission}", request.path.removeprefix("/compute/v1/"))

    def _get(self, request, verb="get"):
        path = "/".join(request.path.split("/")[3:9])
        self.cloud.iam.require(request, f"compute.instances.{verb}", path)
        if path not in self.vms:
            raise Refusal(404, f"The resource '{path}' was not found")
        return self.vms[path]

    @route("GET", "/compute/v1/projects/[^/]+")
    def project(self, request):
        self._require(request, "projects.get")
        items = [{"key": key, "value": value} for key, value in self.project_metadata.items()]
        return {"commonInstanceMetadata": {"items": items}}

    @route("POST", ZONE + "/instances")
    def insert(self, request, project, zone):
        asked = validated("Instance", request.json)
        if template := request.query.get("sourceInstanceTemplate"):
            return self.cloud.groups.insert_single(request, zone, template, asked)
        path, (boot, *attached) = f"projects/{project}/zones/{zone}/instances/{asked['name']}", asked["disks"]
        setting = (f"instances.set{part}" for part in ("Labels", "Metadata", "ServiceAccount", "Tags"))
        self._require(
            request, "instances.create", *setting, "disks.use", "subnetworks.use", "subnetworks.useExternalIp"
        )
        self.cloud.iam.require_use_of(request, asked["serviceAccounts"][0]["email"])
        if boot["source"] not in self.disks or not asked["machineType"].startswith(f"projects/{project}/zones/{zone}/"):
            raise Refusal(400, "Invalid value for field 'resource.disks[0].source' or 'resource.machineType'.")
        gpus = [
            {"type": gpu["acceleratorType"].rpartition("/")[2], "count": gpu["acceleratorCount"]}
            for gpu in asked.get("guestAccelerators", [])
        ]
        inputs = {
            **{key: asked[key] for key in ("name", "labels", "scheduling")},
            **({"guestAccelerators": gpus} if gpus else {}),
            **({"attachedDisks": attached} if attached else {}),
            "project": project,
            "zone": zone,
            "machineType": asked["machineType"].rpartition("/")[2],
            "bootDisk": {"source": boot["source"], "autoDelete": boot["autoDelete"]},
            "networkInterfaces": [
                card | {"accessConfigs": [{}] * len(card["accessConfigs"])} for card in asked["networkInterfaces"]
            ],
            "serviceAccount": asked["serviceAccounts"][0],
            "tags": asked["tags"]["items"],
            "metadata": {item["key"]: item["value"] for item in asked["metadata"]["items"]},
        }
        failure = self.create(path, inputs)
        return self.record(self.vms.get(path), "insert", failure)

    @route("GET", ZONE + "/instances")
    def list(self, request, project, zone):
        self._require(request, "instances.list")
        found = [vm.resource(request.origin) for vm in self.vms.values() if vm.zone == zone]
        return page_of(request, [item for item in found if _matches(request, item)], "items", 3)

    @route("GET", "/compute/v1/projects/[^/]+/aggregated/(instances|disks|acceleratorTypes|instanceGroupManagers)")
    def aggregated(self, request, collection):
        self._require(request, f"{collection}.list")
        if self.unreachable and request.query.get("returnPartialSuccess") != "true":
            raise Refusal(*texts.COMPUTE["unavailable"])
        listed = {
            "instances": lambda: [(vm.zone, vm.resource()) for vm in self.vms.values()],
            "disks": lambda: [(path.split("/")[3], self._disk(path)) for path in self.disks],
            "instanceGroupManagers": lambda: [(it.zone, it.resource()) for it in self.cloud.groups.groups.values()],
            "acceleratorTypes": lambda: [(z, {"name": n}) for n, zs in catalog_tables.GPU_ZONES.items() for z in zs],
        }[collection]()
        listed = [(zone, item) for zone, item in listed if _matches(request, item) and zone not in self.unreachable]
        page, items = page_of(request, listed, "all", 3), {}
        for zone, item in page.pop("all"):
            items.setdefault(f"zones/{zone}", {collection: []})[collection].append(item)
        return page | {"items": items, "unreachables": [f"zones/{zone}" for zone in self.unreachable]}

    @route("GET DELETE", ZONE + "/instances/[^/]+")
    def instance(self, request, *_):
        if request.method == "GET":
            return self._get(request).resource(request.origin)
        if (vm := self._get(request, "delete")).group:
            raise Refusal(400, "A VM of this managed instance group cannot be deleted by itself.")
        self.remove(vm)
        return self.record(vm, "delete")

    @route("POST", ZONE + "/instances/[^/]+/(?:start|resume)")
    def start(self, request, project, zone):
        vm = self._get(request, "start")
        if vm.scheduling.get("terminationTime", "9") <= timestamp(time.time()):
            raise Refusal(400, "Invalid value for field 'scheduling.terminationTime': it is in the past.")
        operation = self.record(
            vm, "start", failure := self.refusal(zone, vm.inputs["machineType"], accelerator_of(vm.inputs))
        )
        if not failure and vm.state != "RUNNING":
            vm.boot()
        return operation

    @route("POST", ZONE + "/instances/[^/]+/stop")
    def stop(self, request, *_):
        vm = self._get(request, "stop")
        if (
            vm.inputs["machineType"].startswith(catalog_tables.WITH_LOCAL_SSD)
            and "discardLocalSsd" not in request.query
        ):
            raise Refusal(400, "VM has a Local SSD attached but an undefined value for `discard-local-ssd`.")
        vm.halt()
        return self.record(vm, "stop")

    @route("POST", ZONE + "/instances/[^/]+/setMetadata")
    def set_metadata(self, request, *_):
        vm = self._get(request, "setMetadata")
        self.cloud.iam.require_use_of(request, vm.account)
        if request.json.get("fingerprint") != str(vm.fingerprint):
            raise Refusal(412, "Supplied fingerprint does not match current metadata fingerprint.")
        vm.metadata = {item["key"]: item["value"] for item in request.json["items"]}
        vm.fingerprint += 1
        vm.guests[0].take_keys()
        return self.record(vm, "setMetadata")

    @route("GET", ZONE + "/instances/[^/]+/getGuestAttributes")
    def guest_attributes(self, request, *_):
        vm = self._get(request, "getGuestAttributes")
        if vm.state != "RUNNING" or not self.cloud.publishes_keys:
            raise Refusal(404, "The resource 'hostkeys/' of type 'Guest Attribute' was not found.")
        return {
            "queryValue": {"items": [{"namespace": "hostkeys", "key": "ssh-ed25519", "value": vm.guests[0].host_key}]}
        }

    @route("POST", ZONE + "/disks")
    def insert_disk(self, request, project, zone):
        asked = validated("Disk", request.json)
        self._require(request, "disks.create", "disks.setLabels", *["disks.useReadOnly"] * ("sourceDisk" in asked))
        if "sourceDisk" not in asked:
            made = {key: asked[key] for key in ("labels", "description", "sourceImage")}
            self.add_disk(zone, asked["name"], asked["sizeGb"], asked["type"], **made)
            return self.record(None, "insert")
        source = asked["sourceDisk"].removeprefix(LINK)
        if source not in self.disks:
            raise Refusal(404, f"The resource '{source}' was not found")
        if (source.split("/")[3], self._disk(source)["type"]) != (zone, asked.get("type")):
            raise Refusal(400, "Invalid value for field 'resource.sourceDisk': a clone has its source's zone and type.")
        if self.disk_quota is not None and len(self.disks) >= self.disk_quota:
            return self.record(None, "insert", ("QUOTA_EXCEEDED", "Quota 'SSD_TOTAL_GB' exceeded.  Limit: 500.0."))
        size, labels = self.disks[source]["sizeGb"], asked.get("labels", {})
        path = self.add_disk(zone, asked["name"], size, asked["type"], labels=labels)
        if (home := Guest(self.cloud, None, source, self.disk_folder(source)).home).exists():
            shutil.copytree(home, self.disk_folder(path) / home.name, symlinks=True)
        return self.record(None, "insert")

    @route("GET DELETE", ZONE + "/disks/[^/]+")
    def disk(self, request, *_):
        path = request.path.removeprefix("/compute/v1/")
        self._require(request, f"disks.{request.method.lower()}")
        if path not in self.disks:
            raise Refusal(404, f"The resource '{path}' was not found")
        if request.method == "GET":
            return self._disk(path)
        self.remove_disk(path)
        return self.record(None, "delete")

    @route("GET", ZONE + r"/operations(?:/operation-(\d+))?")
    def operation(self, request, project, zone, number):
        self._require(request, "zoneOperations.get" if number else "zoneOperations.list")
        if number:
            return self.operations[int(number)]
        return page_of(request, [item for item in self.operations if _matches(request, item)], "items", 3)

    @route("GET", ZONE + "/(?:machineTypes|acceleratorTypes)/([^/]+)")
    def offering(self, request, project, zone, name):
        if not any(zone in s.zones and name in (s.machine_type, s.family) for s in catalog.shapes().values()):
            raise Refusal(404, f"The resource '{request.path}' was not found")
        return {"name": name}
