"""The Cloud TPU API: nodes, queued requests and operations."""

import json
import random
import time

from google.cloud import tpu_v2

from launcher.machines import catalog
from tests.standins import texts
from tests.standins.hosts import Guest
from tests.standins.web import Refusal, page_of, route, timestamp

PLACE = r"/v2(?:alpha1)?/projects/([^/]+)/locations/([^/]+)"
TYPES = "type.googleapis.com/google."


def _validated(kind, body):
    """The body as Google's own message reads it, with enums by name. Unknown fields are refused."""
    try:
        message = kind.from_json(json.dumps(body))
    except Exception as error:
        raise Refusal(400, f"Cloud TPU received a bad request. {error}") from None
    return json.loads(kind.to_json(message, use_integers_for_enums=False, always_print_fields_with_no_presence=False))


def _from_alpha(body):
    """The body in v2's words, and what only v2alpha1 has. Google's client has no message for those fields."""
    alpha = {key: body.pop(key, None) for key in ("provisioning_model", "run_duration")}
    (spec,) = body["tpu"]["node_spec"]
    if "multislice_params" in spec or alpha["provisioning_model"] not in (None, "FLEX_START"):
        raise Refusal(400, "Cloud TPU received a bad request. Unknown name or value.")
    if "multi_node_params" in spec:
        spec["multislice_params"] = spec.pop("multi_node_params")
    seconds = int(alpha["run_duration"]["max_run_duration"].removesuffix("s")) if alpha["run_duration"] else None
    if alpha["provisioning_model"] and (not seconds or seconds > 7 * 86400 or "spot" in body):
        raise Refusal(400, "Cloud TPU received a bad request. Flex-start needs a duration of at most 7 days.")
    return body, seconds


class Node:
    def __init__(self, cloud, path, body):
        self.cloud, self.path, self.body = cloud, path, body
        self.zone, self.name = path.split("/")[3], path.split("/")[5]
        self.id, self.created = random.randrange(1 << 62), time.time() - cloud.age
        self.shape = catalog.shape(body["acceleratorType"])
        self.spot = body.get("schedulingConfig", {}).get("spot", False)
        self.account = body.get("serviceAccount", {}).get("email", "default@developer.gserviceaccount.com")
        self.run_seconds = cloud.tpus.run_seconds.get(body.get("queuedResource"))
        self.state, self.addressed = "CREATING", False
        names = [f"t1v-n-{self.id % 16**8:08x}-w-{index}" for index in range(self.shape.hosts)]
        self.guests = [Guest(cloud, self, name, cloud.folder / name, index) for index, name in enumerate(names)]

    @property
    def metadata(self):
        return self.body.get("metadata", {})

    def enter(self, state):
        self.state = state
        rate = catalog.price(self.shape, catalog.region_of(self.zone), self.spot, bool(self.run_seconds)).hourly or 1.0
        self.cloud.meter.set(self.path, rate if state == "READY" else None)

    def boot(self):
        self.cloud.guests.boot(self.guests)
        self.addressed = True
        self.enter("READY")

    def resource(self, origin=None):
        external = self.body.get("networkConfig", {}).get("enableExternalIps")
        workers = [
            {"ipAddress": inside, "port": 8470, **({"accessConfig": {"externalIp": outside}} if external else {})}
            for inside, outside in (guest.addresses(origin) for guest in (self.guests if self.addressed else ()))
        ]
        live = {"name": self.path, "id": str(self.id), "state": self.state, "createTime": timestamp(self.created)}
        return {**self.body, **live, "networkEndpoints": workers}


class Tpus:
    name = "tpu"

    def __init__(self, cloud):
        self.cloud = cloud
        self.nodes = {}  # path: Node
        self.requests = {}  # path: resource
        self.operations = {}
        self.run_seconds = {}  # of flex-start requests, by path
        self.replaces_slices = False  # whether a request with several slices outlives the loss of one
        self.unreachable = []  # zones that listings leave out
        self.quota = None  # nodes that may exist at once, in any state
        self.most_at_once = 0  # the most nodes of one name that ever existed together

    def _operation(self, parent, work):
        """`work` runs in the background, and returns (code, text) on failure."""
        name = f"{parent}/operations/operation-{len(self.operations)}"
        metadata = {"@type": TYPES + "cloud.common.OperationMetadata"}  # as in Google's docs; the client lacks it
        operation = self.operations[name] = {"name": name, "metadata": metadata, "done": False}

        def finish():
            failure = work()
            ending = {"error": {"code": failure[0], "message": failure[1]}} if failure else {}
            operation.update(ending or {"response": {"@type": TYPES + "protobuf.Empty"}}, done=True)

        self.cloud.later(0, finish)
        return operation

    def _refusal(self, zone, accelerator):
        kind = self.cloud.refusal(zone, accelerator)
        if self.quota is not None and len(self.nodes) >= self.quota:
            kind = "quota"
        if kind is None:
            return None
        code, text = texts.TPU[kind]
        text = text.format(zone=zone, region=catalog.region_of(zone), type=accelerator)
        if code >= 100:
            raise Refusal(code, text)
        return code, text

    def _add(self, path, body):
        node = self.nodes[path] = Node(self.cloud, path, body)
        self.most_at_once = max(self.most_at_once, sum(other.name == node.name for other in self.nodes.values()))
        return node

    def create(self, path, body):
        body = _validated(tpu_v2.Node, body)
        if path in self.nodes:
            raise Refusal(409, f"Resource '{path}' already exists")
        self.cloud.check_attachments(body.get("networkConfig", {}).get("subnetwork"), path.split("/")[3])
        failure = self._refusal(path.split("/")[3], body["acceleratorType"])
        if failure and "PREEMPTED" not in failure[1] and failure != texts.TPU["unknown"]:  # those two leave a node
            return self._operation(path.rsplit("/", 2)[0], lambda: failure)
        node = self._add(path, body)

        def work():
            self.cloud.wait_until(lambda: not self.cloud.holding or node.state != "CREATING")
            if failure:
                node.enter("PREEMPTED" if "PREEMPTED" in failure[1] else "UNKNOWN")
                return failure
            if node.state != "CREATING":
                return texts.TPU["preempted"]
            return node.boot()

        return self._operation(path.rsplit("/", 2)[0], work)

    def remove(self, node):
        node.enter("DELETING")
        self.cloud.guests.halt(node.guests, keep_disks=False)
        if self.nodes.get(node.path) is node:
            del self.nodes[node.path]

    def lose(self, node, state):
        """What a preemption leaves: a dead node or, under a request, no node and a suspended request."""
        request = self.requests.get(node.body.get("queuedResource"))
        if request or state is None:
            self.remove(node)
        else:
            node.enter(state)
        if request and self.replaces_slices and "multisliceParams" in request["tpu"]["nodeSpec"][0]:
            self.cloud.later(0, lambda: self._replace_slice(request, node))
        elif request:
            for other in self._nodes_of(request):
                self.remove(other)
            request["state"] = {"state": "SUSPENDED", "stateInitiator": "SERVICE"}

    def _nodes_of(self, request):
        return [node for node in self.nodes.values() if node.body.get("queuedResource") == request["name"]]

    def _replace_slice(self, request, lost):
        """The others are reset, which ends their processes and keeps their disks."""
        self.cloud.wait_until(lambda: not self.cloud.is_full(lost.zone, lost.shape.accelerator))
        if self.requests.get(request["name"]) is request and request["state"]["state"] == "ACTIVE":
            for other in self._nodes_of(request):
                self.cloud.guests.halt(other.guests, keep_disks=True)
                other.boot()
            self._add(lost.path, lost.body).boot()

    def expire(self, now):
        for node in [node for node in self.nodes.values() if node.run_seconds]:
            if node.created + node.run_seconds <= now and node.path in self.nodes:
                self.lose(node, None)

    def _check_may_create(self, request, node):
        self.cloud.iam.require(request, "tpu.nodes.create", request.path.split("/", 2)[2])
        self.cloud.iam.require_use_of(request, _validated(tpu_v2.Node, node).get("serviceAccount", {}).get("email"))

    def _get(self, request, table, verb="get"):
        path = request.path.split("/", 2)[2].partition(":")[0]
        self.cloud.iam.require(request, f"tpu.{'operations' if table is self.operations else 'nodes'}.{verb}", path)
        if path not in table:
            raise Refusal(404, f"Resource '{path}' was not found")
        return table[path]

    @route("GET", PLACE + "/(nodes|queuedResources)")
    def list(self, request, project, zone, collection):
        self.cloud.iam.require(request, "tpu.nodes.list", f"projects/{project}")
        found = [n.resource() for n in self.nodes.values()] if collection == "nodes" else [*self.requests.values()]
        zones = [item["name"].split("/")[3] for item in found]
        found = [
            item for item, at in zip(found, zones, strict=True) if zone in ("-", at) and at not in self.unreachable
        ]
        return page_of(request, found, collection, 2) | {"unreachable": self.unreachable}

    @route("POST", PLACE + "/nodes")
    def create_node(self, request, project, zone):
        self._check_may_create(request, request.json)
        return self.create(f"projects/{project}/locations/{zone}/nodes/{request.query['nodeId']}", request.json)

    @route("GET", PLACE + "/nodes/[^/:]+")
    def get_node(self, request, *_):
        return self._get(request, self.nodes).resource(request.origin)

    @route("PATCH", PLACE + "/nodes/[^/:]+")
    def update_node(self, request, *_):
        node = self._get(request, self.nodes, "update")
        self.update(node, {field: request.json.get(field, {}) for field in request.query["updateMask"].split(",")})
        return self._operation(node.path.rsplit("/", 2)[0], lambda: None)

    def update(self, node, fields):
        if node.state != "READY":
            raise Refusal(400, f"Cloud TPU received a bad request. update is not supported while in state {node.state}")
        node.body |= fields
        for guest in node.guests:
            guest.take_keys()

    @route("DELETE", PLACE + "/nodes/[^/:]+")
    def delete_node(self, request, *_):
        node = self._get(request, self.nodes, "delete")
        if node.body.get("queuedResource"):
            raise Refusal(400, "Cloud TPU received a bad request. Delete the node's queued resource instead.")
        self.cloud.check_deletable()
        node.enter("DELETING")
        return self._operation(node.path.rsplit("/", 2)[0], lambda: self.remove(node))

    @route("POST", PLACE + "/nodes/[^/:]+:(start|stop)")
    def start_or_stop(self, request, project, zone, verb):
        node = self._get(request, self.nodes, verb)
        if len(node.guests) > 1:
            raise Refusal(400, f'"{verb.title()}Node" is not supported on pod nodes')

        def work():
            if verb == "start":
                return self._refusal(zone, node.shape.accelerator) or node.boot()
            self.cloud.guests.halt(node.guests, keep_disks=True)
            return node.enter("STOPPED")

        return self._operation(node.path.rsplit("/", 2)[0], work)

    @route("POST", PLACE + "/nodes/[^/:]+:getGuestAttributes")
    def guest_attributes(self, request, *_):
        node = self._get(request, self.nodes)

        def items(guest):
            yield {"namespace": "deviceInfo", "key": "hostname", "value": guest.name}
            if self.cloud.publishes_keys:
                yield {"namespace": "hostkeys", "key": "ssh-ed25519", "value": guest.host_key}

        up = node.state == "READY" and not any(guest.preempted and not guest.home.exists() for guest in node.guests)
        return {"guestAttributes": [{"queryValue": {"items": list(items(guest))}} for guest in node.guests if up]}

    @route("POST", PLACE + "/queuedResources")
    def create_request(self, request, project, zone):
        asked, run_seconds = _from_alpha(request.json) if "/v2alpha1/" in request.path else (request.json, None)
        parent, body = f"projects/{project}/locations/{zone}", _validated(tpu_v2.QueuedResource, asked)
        self._check_may_create(request, body["tpu"]["nodeSpec"][0]["node"])
        path = f"{parent}/queuedResources/{request.query['queuedResourceId']}"
        if path in self.requests:
            raise Refusal(409, f"Resource '{path}' already exists")
        spec, now = body["tpu"]["nodeSpec"][0], time.time()
        self.run_seconds[path] = run_seconds
        if spec.get("multisliceParams", {}).get("nodeCount", 2) < 2:
            raise Refusal(400, "Cloud TPU received a bad request. nodeCount must be greater than 1.")
        if self.cloud.refused_for(zone, spec["node"]["acceleratorType"]) not in (None, "capacity"):
            failure = self._refusal(zone, spec["node"]["acceleratorType"])
            state = {"state": "FAILED", "failedData": {"error": {"code": failure[0], "message": failure[1]}}}
        else:
            state = {"state": "WAITING_FOR_RESOURCES"}
        filed = self.requests[path] = body | {"name": path, "createTime": timestamp(now), "state": state}
        self.cloud.later(0, lambda: self._serve(filed, spec, zone))
        return self._operation(parent, lambda: None)

    def _serve(self, filed, spec, zone):
        def is_in(state):
            return self.requests.get(filed["name"]) is filed and filed["state"]["state"] == state

        self.cloud.wait_until(
            lambda: not self.cloud.is_full(zone, spec["node"]["acceleratorType"]) or not is_in("WAITING_FOR_RESOURCES")
        )
        if is_in("WAITING_FOR_RESOURCES"):
            filed["state"] = {"state": "PROVISIONING"}
            self.cloud.wait_until(lambda: not self.cloud.is_holding(zone))
        if is_in("PROVISIONING"):
            tier = {"schedulingConfig": {"spot": True}} if "spot" in filed else {}
            body = spec["node"] | tier | {"queuedResource": filed["name"]}
            several = spec.get("multisliceParams")
            names = (
                [f"{several['nodeIdPrefix']}-{n}" for n in range(several["nodeCount"])] if several else [spec["nodeId"]]
            )
            for name in names:
                self._add(f"{spec['parent']}/nodes/{name}", dict(body)).boot()
            filed["state"] = {"state": "ACTIVE"}

    @route("GET", PLACE + "/queuedResources/[^/:]+")
    def get_request(self, request, *_):
        return self._get(request, self.requests)

    @route("DELETE", PLACE + "/queuedResources/[^/:]+")
    def delete_request(self, request, *_):
        filed = self._get(request, self.requests, "delete")
        state, forced = filed["state"]["state"], request.query.get("force", "").lower() == "true"
        if state == "PROVISIONING" or (state == "ACTIVE" and not forced):
            raise Refusal(400, f"DeleteQueuedResource is not supported when state is {state}")
        self.cloud.check_deletable()
        filed["state"] = {"state": "DELETING"}

        def work():
            for node in self._nodes_of(filed):
                self.remove(node)
            self.requests.pop(filed["name"], None)

        return self._operation(filed["name"].rsplit("/", 2)[0], work)

    @route("GET", PLACE + "/operations/[^/]+")
    def get_operation(self, request, *_):
        return self._get(request, self.operations)

    @route("GET", "/v2/projects/([^/]+)/locations")
    def locations(self, request, project):
        return page_of(request, [{"locationId": zone} for zone in sorted(catalog.known_zones())], "locations", 20)

    @route("GET", PLACE + "/(acceleratorTypes|runtimeVersions)")
    def offerings(self, request, project, zone, collection):
        refused = self.cloud.refusals.get(zone, (None,))[0]
        if refused == "zone":
            raise Refusal(403, texts.TPU["zone"][1].format(zone=zone))
        shapes = [
            s for s in catalog.shapes().values() if s.kind == "tpu" and zone in s.zones and refused != "not offered"
        ]
        shapes = [shape for shape in shapes if not catalog.needs_compute(shape)]
        if collection == "acceleratorTypes":
            return page_of(request, [{"type": shape.accelerator} for shape in shapes], collection, 100)
        return {collection: [{"version": runtime} for runtime in {shape.runtime for shape in shapes}]}
