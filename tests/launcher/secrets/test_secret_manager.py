import pytest

from launcher.base_output import Base
from launcher.common.errors import UsageError
from launcher.common.naming import OWNER_LABEL
from launcher.host import secrets as host_vault
from launcher.secrets import read_secret
from launcher.secrets.secret_manager import SecretManager
from launcher.secrets.store import SecretFolder
from launcher.stacks import secrets
from tests.standins.fixtures import WORKER, plant

BASE = Base(
    project="stand-in", region="us-central2", store="gs://b", worker_account=WORKER, secrets=("LISTED", "THEIRS")
)


@pytest.fixture(params=["google", "folder"])
def vault_and_address(request, cloud, tmp_path, monkeypatch):
    if request.param == "folder":
        return SecretFolder(str(tmp_path / "vault")), str(tmp_path / "vault")
    plant(cloud, "v4-8")
    monkeypatch.setenv("GCE_METADATA_HOST", cloud.machine().guests[0].env["GCE_METADATA_HOST"])
    monkeypatch.setattr("launcher.host.google._token", ("", 0.0))
    return SecretManager(BASE), BASE.vault


def test_a_host_reads_each_version_until_the_secret_is_deleted(vault_and_address):
    secret_store, address = vault_and_address
    assert [secrets.set_secret(secret_store, "HF_TOKEN", value) for value in (b"old\n", b"\xef\xbb\xbfnew $x\r\n")] == [
        1,
        2,
    ]
    assert host_vault.fetch(address, "HF_TOKEN") == ("2", b"new $x")
    assert host_vault.fetch(address, "HF_TOKEN", "1") == ("1", b"old")
    assert read_secret(address, "HF_TOKEN") == b"new $x"
    assert [(one.name, one.version) for one in secret_store.list()] == [("HF_TOKEN", 2)]
    with pytest.raises(UsageError, match="Did you mean HF_TOKEN"):
        secrets.delete_secret(secret_store, "HF_TOKN")
    secrets.delete_secret(secret_store, "HF_TOKEN")
    assert (secret_store.list(), read_secret(address, "HF_TOKEN")) == ([], None)


def test_a_token_is_trimmed_and_a_key_file_is_not():
    assert [secrets.clean(value) for value in (b"token \n  \n", b"BEGIN\nEND\n")] == [b"token", b"BEGIN\nEND\n"]


def test_local_secrets_are_private(tmp_path):
    SecretFolder(str(tmp_path / "vault")).set("KEY", b"value")
    assert [(tmp_path / path).stat().st_mode & 0o777 for path in ("vault", "vault/KEY/1")] == [0o700, 0o600]


def test_a_base_stacks_secret_is_emptied_and_an_existing_one_is_never_deleted(cloud):
    cloud.secrets.add("LISTED", b"a", {OWNER_LABEL: "0123abcd"})
    cloud.secrets.add("THEIRS", b"b")
    cloud.secrets.add("UNRELATED", b"c")
    secret_store = SecretManager(BASE)
    secrets.delete_secret(secret_store, "LISTED")
    assert read_secret(BASE.vault, "LISTED") is None
    with pytest.raises(UsageError, match="never deleted"):
        secrets.delete_secret(secret_store, "THEIRS")
    assert [(one.name, one.version) for one in secret_store.list()] == [("LISTED", None), ("THEIRS", 1)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("../x", b"v"), ("KEY=hunter2", b"v"), ("KEY", b"\n"), ("KEY", "hunter2".encode("utf-16")), ("KEY", b"x" * 65537)],
    ids=["path", "assignment", "empty", "utf-16", "large"],
)
def test_bad_input_stores_nothing_and_is_not_echoed(tmp_path, name, value):
    with pytest.raises(UsageError) as caught:
        secrets.set_secret(SecretFolder(str(tmp_path / "vault")), name, value)
    assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", [b"HF_TOKEN=abc\n", b"A=1\r\nexport HF_TOKEN=abc\r\n"])
def test_an_env_file_is_not_stored_as_a_value(tmp_path, text):
    store = SecretFolder(str(tmp_path))
    with pytest.raises(UsageError, match="what follows the =") as refusal:
        secrets.set_secret(store, "HF_TOKEN", text)
    assert ("abc" in str(refusal.value), store.list()) == (False, [])
