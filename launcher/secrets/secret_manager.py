"""Secrets in Secret Manager. The hosts' account is given access to each one separately."""

import base64
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from google.api_core import exceptions
from google.api_core.retry import Retry

from launcher.base_output import Base
from launcher.common.errors import LauncherError
from launcher.common.naming import OWNER_LABEL, SECRET_NAME
from launcher.common.progress import log
from launcher.google import api
from launcher.google.api import Json
from launcher.secrets.store import Secret, SecretStore

SERVICE = "secretmanager"
ACCESSOR = "roles/secretmanager.secretAccessor"
BY_LAUNCHER = "launcher"  # the owner of a secret that no base stack declares


def read(secret_store: str, name: str) -> bytes | None:
    """The latest value, or None if there is none."""
    return read_version(f"{secret_store}/secrets/{name}/versions/latest")


def read_version(path: str) -> bytes | None:
    doing = f"read secret {path.split('/')[3]}"
    with api.calling(doing), api.unless_missing(), suppress(exceptions.BadRequest):  # it is destroyed
        return base64.b64decode(api.get(SERVICE, f"{path}:access")["payload"].get("data", ""))
    return None


def add_version(secret: str, value: bytes) -> str:
    """Returns the version's path. Google takes two a second for one secret, so a refusal is waited out."""
    with api.calling(f"add a version to secret {secret.rpartition('/')[2]}"):
        return Retry(timeout=60)(api.send)("POST", SERVICE, f"{secret}:addVersion", _payload(value))["name"]


def destroy_version(path: str) -> None:
    with api.calling(f"destroy {path}"), api.unless_missing(), suppress(exceptions.BadRequest):  # it is destroyed
        api.send("POST", SERVICE, f"{path}:destroy", {})


def _payload(value: bytes) -> Json:
    return {"payload": {"data": base64.b64encode(value).decode()}}


def _last_part(resource: Json) -> str:
    return resource["name"].rpartition("/")[2]


class SecretManager(SecretStore):
    def __init__(self, base: Base) -> None:
        self.base, self.address, self.where = base, base.vault, f"Secret Manager of project {base.project}"

    def _path(self, name: str) -> str:
        return f"{self.base.vault}/secrets/{name}"

    def _described(self, secret: Json) -> Secret:
        name, number, updated = _last_part(secret), None, None
        latest = api.look_up(SERVICE, f"{self._path(name)}/versions/latest")
        if latest and latest["state"] == "ENABLED":
            number, updated = int(_last_part(latest)), api.instant(latest["createTime"])
        return Secret(name=name, version=number, updated=updated, is_ours=OWNER_LABEL in secret.get("labels", {}))

    def find(self, name: str) -> Secret | None:
        secret = api.look_up(SERVICE, self._path(name))
        return self._described(secret) if secret else None

    def list(self) -> list[Secret]:
        with api.calling("list the secrets"), ThreadPoolExecutor(10) as pool:
            listed = api.items(SERVICE, f"{self.base.vault}/secrets", "secrets")
            used = [
                one
                for one in listed
                if (OWNER_LABEL in one.get("labels", {}) or _last_part(one) in self.base.secrets)
                and re.fullmatch(SECRET_NAME, _last_part(one))  # which leaves out the cloud watchers' own
            ]
            return sorted(pool.map(self._described, used), key=lambda secret: secret.name)

    def set(self, name: str, value: bytes) -> int:
        payload = _payload(value)
        with api.calling(f"set secret {name}"):
            try:
                version = api.send("POST", SERVICE, f"{self._path(name)}:addVersion", payload)
            except exceptions.NotFound:
                secret = {"replication": {"automatic": {}}, "labels": {OWNER_LABEL: BY_LAUNCHER}}
                with suppress(exceptions.Conflict):
                    api.send("POST", SERVICE, f"{self.base.vault}/secrets", secret, secretId=name)
                version = api.send("POST", SERVICE, f"{self._path(name)}:addVersion", payload)
        try:
            self._grant(name)
        except LauncherError as error:
            if name not in self.base.secrets:
                raise LauncherError(f"The value is stored, but hosts cannot read it yet. {error}") from error
            log.debug("The base stack has granted access already. %s", error)
        return int(_last_part(version))

    def _grant(self, name: str) -> None:
        """The policy's etag makes Google refuse the write if someone else changed it meanwhile."""
        if not self.base.worker_account:  # an existing machine, with no base
            return log.info("For hosts to read %s, their service account needs %s on it.", name, ACCESSOR)
        member, path = f"serviceAccount:{self.base.worker_account}", self._path(name)
        with api.calling(f"let the hosts read secret {name}"):
            policy = api.get(SERVICE, f"{path}:getIamPolicy", **{"options.requestedPolicyVersion": 3})
            bindings = policy.setdefault("bindings", [])
            if not any(binding["role"] == ACCESSOR and member in binding.get("members", []) for binding in bindings):
                bindings.append({"role": ACCESSOR, "members": [member]})
                api.send("POST", SERVICE, f"{path}:setIamPolicy", {"policy": policy})

    def delete(self, name: str) -> None:
        """A secret that a base stack declares stays, empty, so that the stack's state remains true."""
        with api.calling(f"delete secret {name}"):
            secret = api.get(SERVICE, self._path(name))
            if secret.get("labels", {}).get(OWNER_LABEL) == BY_LAUNCHER and name not in self.base.secrets:
                api.send("DELETE", SERVICE, self._path(name))
                return
            for version in api.items(SERVICE, f"{self._path(name)}/versions", "versions"):
                if version["state"] != "DESTROYED":
                    destroy_version(version["name"])
