"""Setting, listing and deleting the secrets that a stack's jobs can ask for. No message here ever holds a value."""

import codecs
import re

from launcher.common.errors import UsageError, suggestion
from launcher.common.home import local_secrets
from launcher.common.naming import SECRET_NAME
from launcher.project.root import Project
from launcher.pulumi.stack import PulumiStack
from launcher.secrets.store import Secret, SecretFolder, SecretStore

LARGEST = 64 << 10  # bytes; Secret Manager's limit


def open_secret_store(project: Project, stack_name: str | None) -> SecretStore:
    """Secrets are usually set before any machine exists, so the last place to ask is the base stack."""
    try:
        stack = PulumiStack.select(project, stack_name)
    except UsageError:
        stack = PulumiStack(project, "base")
        if stack_name or stack.state().base is None:
            raise
    config = stack.config()
    if config and not config.is_cloud:
        return SecretFolder(local_secrets())
    from launcher.secrets.secret_manager import SecretManager

    return SecretManager(stack.base())


def check_name(name: str) -> None:
    if not re.fullmatch(SECRET_NAME, name):  # it is not repeated, since it may be NAME=VALUE
        raise UsageError(
            "A secret is named like the variable that jobs get: letters, digits and _, such as HF_TOKEN. "
            "Its value is asked for, or read from stdin."
        )


def clean(value: bytes) -> bytes:
    """One line loses what editors and `echo` put around it. Several stay whole: a key file needs its last newline."""
    if len(value) > LARGEST:
        raise UsageError(f"A secret holds at most {LARGEST >> 10} KiB. Put larger files in the bucket.")
    value = value.removeprefix(codecs.BOM_UTF8)
    if b"\n" not in value.strip():
        value = value.strip()
    if b"\0" in value:
        raise UsageError("The value has a NUL byte, which no variable can hold. Save it as UTF-8, or in base64.")
    if not value.strip():
        raise UsageError("The value is empty, so nothing was stored. Type it at the prompt, or pipe it in.")
    return value


def plan_set(secret_store: SecretStore, name: str) -> list[str]:
    check_name(name)
    action = f"add a version to secret {name}" if secret_store.find(name) else f"create secret {name}"
    return [f"{action} in {secret_store.where}, and let the hosts read it"]


def set_secret(secret_store: SecretStore, name: str, value: bytes) -> int:
    check_name(name)
    value = clean(value)
    if re.search(rf"(?m)^(export +)?{name} *=".encode(), value):
        raise UsageError(f"The value has a line {name}=..., as a .env file does. Give only what follows the =.")
    return secret_store.set(name, value)


def list_secrets(secret_store: SecretStore) -> list[Secret]:
    return secret_store.list()


def plan_delete(secret_store: SecretStore, name: str) -> list[str]:
    check_name(name)
    secret = secret_store.find(name)
    if secret is None:
        hint = suggestion(name, (known.name for known in secret_store.list()))
        raise UsageError(f"There is no secret {name} in {secret_store.where}.{hint} List them with: tpus secrets list")
    if not secret.is_ours:
        raise UsageError(
            f"Secret {name} was not made by tpu-stacks, so it is never deleted here. "
            "To end the hosts' access, take it out of `secrets` in the base stack."
        )
    return [
        f"destroy every version of secret {name} in {secret_store.where}; runs that use it can no longer be recovered"
    ]


def delete_secret(secret_store: SecretStore, name: str) -> None:
    plan_delete(secret_store, name)
    secret_store.delete(name)
