"""Probes of a Google Cloud project for `preflight`."""

import shutil
from collections.abc import Iterator
from typing import Any

from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request

from launcher.cluster import Cluster
from launcher.common.errors import LauncherError, Unavailable, suggestion
from launcher.google import access, api
from launcher.google.errors import Failure, classify
from launcher.machines import catalog, offerings
from launcher.machines.config import BaseConfig, ComputeConfig
from launcher.machines.kinds import full_kind
from launcher.stacks.checks import Check


def run_all(project: str | None, config: ComputeConfig | BaseConfig | None, up: Cluster | None = None) -> list[Check]:
    """Every probe that applies, up to the first that the later ones depend on and that fails.

    `up` is the stack's present machines, if it has any.
    """
    checks = [credentials()]
    if checks[-1].ok:
        checks.append(project_exists(project))
    if not checks[-1].ok or project is None:
        return checks
    if not isinstance(config, BaseConfig):
        checks.append(apis(project))
    if config is not None:
        checks.append(permissions(project, config))
    if isinstance(config, BaseConfig):
        checks.append(region_is_open(project, config.region))
    if isinstance(config, ComputeConfig):
        checks += [zone_offers(project, zone, each) for each in config.variants for zone in each.zones]
        if config.external_ips:
            largest_last = sorted(config.variants, key=lambda each: each.hosts)
            hosts = {catalog.region_of(zone): each.hosts for each in largest_last for zone in each.zones}
            checks += [addresses(project, region, count, up) for region, count in hosts.items()]
        else:
            checks.append(tunnel_program())
    return checks


def failed(name: str, error: LauncherError) -> Check:
    advice = next((failure.advice for failure in Failure if str(error).endswith(failure.advice)), "")
    detail = str(error).removesuffix(advice).strip()
    if classify(detail) is Failure.PERMISSION:
        advice = "Check the name, and ask the project's owner for access."
    if "quota project" in detail:
        advice = "Run: export GOOGLE_CLOUD_QUOTA_PROJECT=PROJECT"
    return Check(name=name, ok=False, detail=detail, fix=advice)


def credentials() -> Check:
    try:
        login = api.credentials()
        if not login.valid:
            login.refresh(Request())
    except GoogleAuthError as error:
        return Check(name="credentials", ok=False, detail=str(error), fix=Failure.CREDENTIALS.advice)
    return Check(name="credentials", ok=True, detail=getattr(login, "service_account_email", "logged in"))


def project_exists(project: str | None) -> Check:
    if not project:
        return Check(name="project", ok=False, detail="No project is set.", fix=access.NAME_A_PROJECT)
    try:
        with api.calling(f"read project {project}"):
            state = api.get("cloudresourcemanager", f"projects/{project}").get("lifecycleState")
    except LauncherError as error:
        return failed("project", error)
    if state != "ACTIVE":
        return Check(name="project", ok=False, detail=f"{project} is {state}.", fix=access.NAME_A_PROJECT)
    return Check(name="project", ok=True, detail=project)


def apis(project: str) -> Check:
    names = [f"projects/{project}/services/{service}" for service in access.SERVICES]
    try:
        with api.calling("list the project's APIs"):
            listed = api.get("serviceusage", f"projects/{project}/services:batchGet", names=names)
    except LauncherError as error:
        return failed("APIs", error)
    enabled = {item["name"].rpartition("/")[2] for item in listed.get("services", []) if item["state"] == "ENABLED"}
    if off := [service for service in access.SERVICES if service not in enabled]:
        return Check(name="APIs", ok=False, detail=f"Off: {', '.join(off)}.", fix=Failure.API_DISABLED.advice)
    return Check(name="APIs", ok=True, detail="all on")


def _needed(config: ComputeConfig | BaseConfig) -> Iterator[str]:
    if isinstance(config, BaseConfig):
        yield from ("base", "github") if config.github_repository else ("base",)
    else:
        yield from {each.kind if full_kind(each) == each.kind else "compute" for each in config.variants}
        yield from () if config.external_ips else ("iap",)
        yield from ("watcher",) if config.watcher else ()


def permissions(project: str, config: ComputeConfig | BaseConfig) -> Check:
    roles: dict[str, set[str]] = {}
    for role, names in (entry for group in sorted(_needed(config)) for entry in access.PERMISSIONS[group].items()):
        roles.setdefault(role, set()).update(names)
    wanted = {"permissions": sorted({name for names in roles.values() for name in names})}
    try:
        with api.calling("test your permissions"):
            answer = api.send("POST", "cloudresourcemanager", f"projects/{project}:testIamPermissions", wanted)
    except LauncherError as error:
        return failed("permissions", error)
    lacking = set(wanted["permissions"]) - set(answer.get("permissions", []))
    if not lacking:
        return Check(name="permissions", ok=True, detail="all held")
    grants = [
        f"gcloud projects add-iam-policy-binding {project} --member=user:YOU --role={role}"
        for role, names in roles.items()
        if lacking.intersection(names)
    ]
    detail = f"Not held on the project: {', '.join(sorted(lacking))}."
    return Check(name="permissions", ok=False, detail=detail, fix="\n".join(["Have an owner run:", *grants]))


def zone_offers(project: str, zone: str, config: ComputeConfig) -> Check:
    name, shape = f"zone {zone}", config.shape
    try:
        if not offerings.offers(project, zone, shape, config.api):
            fix = f"Change zones. To see where it is offered, run: tpus catalog --live {shape.accelerator}"
            return Check(name=name, ok=False, detail=f"It does not offer {shape.accelerator}.", fix=fix)
        if config.runtime_version and config.runtime_version not in (known := offerings.runtimes(project, zone)):
            fix = f"Change runtimeVersion.{suggestion(config.runtime_version, known)}"
            return Check(name=name, ok=False, detail=f"It has no runtime {config.runtime_version}.", fix=fix)
    except LauncherError as error:
        return failed(name, error)
    return Check(name=name, ok=True, detail=f"offers {shape.accelerator}")


def _region(project: str, region: str) -> dict[str, Any]:
    with api.calling(f"read region {region}"):
        return api.get("compute", f"projects/{project}/regions/{region}")


def region_is_open(project: str, region: str) -> Check:
    """Only Compute Engine can tell, and in a new project its API is off until the base is up."""
    name, open_to = f"region {region}", access.RESTRICTED_REGIONS.get(region)
    try:
        _region(project, region)
    except Unavailable as error:
        return failed(name, error)
    except LauncherError as error:
        said = failed(name, error).detail
        elsewhere = "use a base in another region, such as base-us-central1"
        if classify(said) is not Failure.API_DISABLED and "compute.regions.get" not in said:
            fix = f"It is open only to {open_to}. Ask Google for that" if open_to else "Check its name"
            return Check(name=name, ok=False, detail=said, fix=f"{fix}, or {elsewhere}.")
        if open_to:
            detail = f"It is open only to {open_to}, and Compute Engine would not say whether this is one. {said}"
            fix = f"Either {elsewhere}, or check again after: gcloud services enable compute.googleapis.com"
            return Check(name=name, ok=False, detail=detail, fix=f"{fix} --project={project}")
        return Check(name=name, ok=True, detail="not checked, since Compute Engine cannot be asked yet")
    return Check(name=name, ok=True, detail="open to this project")


def addresses(project: str, region: str, hosts: int, up: Cluster | None) -> Check:
    """Every host takes one of the region's external addresses, of which a new project may have just 4 or 8."""
    name = f"addresses in {region}"
    try:
        quotas = _region(project, region).get("quotas", [])
    except LauncherError as error:
        return failed(name, error)
    quota = next((quota for quota in quotas if quota["metric"] == "IN_USE_ADDRESSES"), None)
    if quota is None:
        return Check(name=name, ok=True, detail="Google lists no limit")
    own = len(up.hosts) if up and up.external_ips and catalog.region_of(up.zone) == region else 0
    free = max(0, int(quota["limit"] - max(0, quota.get("usage", 0) - own)))
    if free >= hosts:
        return Check(name=name, ok=True, detail=f"{hosts} needed, {free} free")
    detail = f"{hosts} needed, one for each host, but the IN_USE_ADDRESSES quota of {quota['limit']:g} leaves {free}."
    fix = "Set externalIps to false, or ask for more at https://console.cloud.google.com/iam-admin/quotas"
    return Check(name=name, ok=False, detail=detail, fix=fix)


def tunnel_program() -> Check:
    if found := shutil.which("gcloud"):
        return Check(name="gcloud", ok=True, detail=found)
    detail = "With externalIps: false, hosts are reached through gcloud's IAP tunnel."
    return Check(name="gcloud", ok=False, detail=detail, fix="Install it: https://cloud.google.com/sdk/docs/install")
