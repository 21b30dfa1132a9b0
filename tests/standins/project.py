"""The project's smaller APIs: IAM, its regions, Secret Manager, Service Usage and the Billing Catalog."""

import base64
import re
import time

from launcher.machines import catalog_tables
from tests.standins.web import Refusal, page_of, route, timestamp

NUMBER = "123456789"
ROLES = {
    "roles/storage.objectUser": {f"storage.objects.{verb}" for verb in ("get", "list", "create", "update", "delete")},
    "roles/storage.objectViewer": {"storage.objects.get", "storage.objects.list"},
    "roles/secretmanager.secretAccessor": {"secretmanager.versions.access"},
    "roles/secretmanager.secretVersionManager": {"secretmanager.versions.add", "secretmanager.versions.destroy"},
    "roles/iam.serviceAccountUser": {"iam.serviceAccounts.actAs"},
    "roles/workflows.invoker": {"workflows.executions.create"},
}


class Iam:
    """Service accounts get what stacks granted them. Any other caller is the project's owner, less `lacking`."""

    name = "iam"

    def __init__(self, cloud):
        self.cloud = cloud
        self.roles = dict(ROLES)
        self.grants = []  # (member, role, the prefixes of the resources that it covers)
        self.lacking = set()
        self.unseen = []  # the HTTP statuses of the next reads of a service account
        self.closed_regions = set()
        self.address_quota = 69  # in each region

    def allows(self, request, permission, resource):
        if request.account is None:
            return permission not in self.lacking
        return any(
            member == f"serviceAccount:{request.account}"
            and permission in self.roles.get(role, ())
            and f"{resource}/".startswith(prefixes)
            for member, role, prefixes in self.grants
        )

    def require(self, request, permission, resource):
        if not self.allows(request, permission, resource):
            raise Refusal(403, f"Permission '{permission}' denied on resource '{resource}' (or it may not exist).")

    def require_use_of(self, request, account):
        self.require(request, "iam.serviceAccounts.actAs", f"projects/{self.cloud.project}/serviceAccounts/{account}")

    @route("GET", "/v1/projects/[^/]+/serviceAccounts/([^/]+)")
    def account(self, request, email):
        if self.unseen:
            raise Refusal(self.unseen.pop(0), f"Service account {email} does not exist.")
        return {"email": email}

    @route("GET", "/v1/projects/([^/:]+)")
    def project(self, request, name):
        if name != self.cloud.project:
            raise Refusal(403, "The caller does not have permission")
        return {"projectId": name, "projectNumber": NUMBER, "lifecycleState": "ACTIVE"}

    @route("POST", "/v1/projects/[^/:]+:testIamPermissions")
    def test_permissions(self, request):
        held = [name for name in request.json["permissions"] if self.allows(request, name, "projects")]
        return {"permissions": held} if held else {}

    @route("GET", "/compute/v1/projects/[^/]+/regions/([^/]+)")
    def region(self, request, name):
        self.cloud.check_service("compute")
        if name in self.closed_regions:
            raise Refusal(403, f"Permission denied on 'locations/{name}' (or it may not exist).")
        used = sum(len(machine.guests) for machine in self.cloud.machines if machine.zone.startswith(f"{name}-"))
        quota = {"metric": "IN_USE_ADDRESSES", "limit": float(self.address_quota), "usage": float(used)}
        return {"name": name, "status": "UP", "quotas": [quota]}

    @route("GET", "/v1/projects/[^/]+/services:batchGet")
    def services(self, request):
        def state(name):
            return "DISABLED" if name.rpartition("/")[2].partition(".")[0] in self.cloud.disabled else "ENABLED"

        return {"services": [{"name": name, "state": state(name)} for name in request.lists["names"]]}


class Secrets:
    name = "secretmanager"
    SECRET = "/v1/projects/[^/]+/secrets/([^/:]+)"

    def __init__(self, cloud):
        self.cloud = cloud
        self.secrets = {}  # id: resource
        self.values = {}  # id: [(bytes, or None once destroyed; creation time)]

    def add(self, name, value=None, labels=None):
        if name in self.secrets:
            raise Refusal(409, f"Secret [projects/{NUMBER}/secrets/{name}] already exists.")
        path = f"projects/{NUMBER}/secrets/{name}"
        self.secrets[name] = {"name": path, "labels": labels or {}, "createTime": timestamp(time.time())}
        self.values[name] = [] if value is None else [(value, time.time())]
        return self.secrets[name]

    def _get(self, name):
        if name not in self.secrets:
            raise Refusal(404, f"Secret [projects/{NUMBER}/secrets/{name}] not found or has no versions.")
        return self.secrets[name]

    def _version(self, name, number):
        path, values = self._get(name)["name"], self.values[name]
        number = len(values) if number == "latest" else int(number)
        if not 0 < number <= len(values):
            raise Refusal(404, f"Secret [{path}] not found or has no versions.")
        value, created = values[number - 1]
        state = "DESTROYED" if value is None else "ENABLED"
        return {"name": f"{path}/versions/{number}", "state": state, "createTime": timestamp(created)}, value

    @route("GET POST", "/v1/projects/[^/]+/secrets")
    def collection(self, request):
        if request.method == "GET":
            return page_of(request, list(self.secrets.values()), "secrets", 2)
        return self.add(request.query["secretId"], labels=request.json.get("labels"))

    @route("GET DELETE", SECRET)
    def secret(self, request, name):
        found = self._get(name)
        if request.method == "DELETE":
            del self.secrets[name], self.values[name]
            self.cloud.iam.grants = [grant for grant in self.cloud.iam.grants if grant[2] != (f"secrets/{name}/",)]
            return {}
        return found

    @route("POST", SECRET + ":addVersion")
    def add_version(self, request, name):
        self.cloud.iam.require(request, "secretmanager.versions.add", f"secrets/{name}")
        self._get(name)
        self.values[name].append((base64.b64decode(request.json["payload"]["data"]), time.time()))
        return self._version(name, "latest")[0]

    @route("GET", SECRET + "/versions")
    def versions(self, request, name):
        self._get(name)
        found = [self._version(name, number)[0] for number in range(len(self.values[name]), 0, -1)]
        return page_of(request, found, "versions", 2)

    @route("GET POST", SECRET + r"/versions/(\w+)(:access|:destroy)?")
    def version(self, request, name, number, verb):
        self.cloud.iam.require(request, f"secretmanager.versions.{(verb or ':get')[1:]}", f"secrets/{name}")
        version, value = self._version(name, number)
        if verb and value is None:
            raise Refusal(400, f"Secret Version [{version['name']}] is in DESTROYED state.")
        if verb == ":destroy":
            self.values[name][int(number) - 1] = (None, time.time())
        return (
            {"name": version["name"], "payload": {"data": base64.b64encode(value).decode()}}
            if verb == ":access"
            else version
        )

    @route("GET POST", SECRET + ":[gs]etIamPolicy")
    def policy(self, request, name):
        self._get(name)
        iam, scope = self.cloud.iam, (f"secrets/{name}/",)
        if request.path.endswith("setIamPolicy"):
            bindings = request.json["policy"].get("bindings", [])
            iam.grants = [grant for grant in iam.grants if grant[2] != scope]
            iam.grants += [(member, one["role"], scope) for one in bindings for member in one["members"]]
        return {"bindings": [{"role": role, "members": [member]} for member, role, at in iam.grants if at == scope]}


def _sku(description, usage, region, rate):
    price = {"units": str(int(rate)), "nanos": round(rate % 1 * 1e9)}
    return {
        "description": description,
        "category": {"usageType": usage},
        "serviceRegions": [region],
        "pricingInfo": [{"pricingExpression": {"tieredRates": [{"unitPrice": price}]}}],
    }


class Billing:
    """TPUs cost what the catalog says, times `factor`. Of the GPU VMs, those with an A100 have prices."""

    name = "cloudbilling"
    A100 = (("Nvidia Tesla A100 GPU", 2.933908), ("A2 Instance Core", 0.031611), ("A2 Instance Ram", 0.004237))

    def __init__(self):
        self.factor = 1.0
        self.for_project = None  # True refuses a caller who names no quota project, and False one who does

    def _tpus(self, old):
        for family, regions in catalog_tables.TPU_PRICES.items():
            for region, rates in regions.items():
                on_demand, spot = ((rate or 0) * self.factor for rate in rates)
                if old and re.match("v[234]", family):
                    words = f"Tpu-{family[:2]}{' Pod' if family not in ('v2', 'v3') else ''} Accelerator running in USA"
                    yield _sku(words, "OnDemand", region, on_demand * 4)
                    yield _sku(f"Preemptible {words}", "Preemptible", region, spot * 4)
                elif not old and not re.match("v[234]", family):
                    name = f"Tpu{family.removeprefix('tpu').capitalize()}"
                    yield _sku(f"Reserved {name} running in Americas", "OnDemand", region, 99)
                    yield _sku(f"{name} running in Americas", "OnDemand", region, on_demand)
                    yield _sku(
                        f"{name} attached to Spot Preemptible VMs running in Americas", "Preemptible", region, spot
                    )

    def _gpus(self):
        for name, rate in self.A100:
            spot = f"{name} attached to Spot Preemptible VMs" if "GPU" in name else f"Spot Preemptible {name}"
            yield _sku(f"{name} running in Americas", "OnDemand", "us-central1", rate * self.factor)
            yield _sku(f"{spot} running in Americas", "Preemptible", "us-central1", rate * self.factor / 2)

    @route("GET", "/v1/services/([^/]+)/skus")
    def skus(self, request, service):
        if self.for_project is True and "$userProject" not in request.query:
            raise Refusal(
                403, "The cloudbilling.googleapis.com API requires a quota project, which is not set by default."
            )
        if self.for_project is False and (project := request.query.get("$userProject")):
            raise Refusal(403, f"Caller does not have required permission to use project {project}.")
        old = service == "E000-3F24-B8AA"
        return page_of(request, [*self._tpus(old), *(() if old else self._gpus())], "skus", 40)
