import json
import subprocess

import pytest
from google.auth.exceptions import DefaultCredentialsError

from launcher.bucket import gcs
from launcher.google import api
from launcher.google.login import SCOPES, default_login

USER = dict.fromkeys(("client_id", "client_secret", "refresh_token"), "made-up") | {"type": "authorized_user"}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def gcloud_file(tmp_path, monkeypatch):
    """Where gcloud keeps its login. Starting any program fails the test."""
    monkeypatch.delenv("CLOUDSDK_CONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "Popen", lambda argv, **_: pytest.fail(f"It started {argv}."))
    (folder := tmp_path / ".config/gcloud").mkdir(parents=True)
    default_login.cache_clear()
    gcs._client.cache_clear()
    yield folder / "application_default_credentials.json"
    default_login.cache_clear()
    gcs._client.cache_clear()


@pytest.mark.parametrize(("stored", "named"), [(None, None), ("at-login", None), ("at-login", "chosen")])
def test_only_a_variable_names_a_quota_project(gcloud_file, monkeypatch, stored, named):
    gcloud_file.write_text(json.dumps(USER | {"quota_project_id": stored}))
    if named:
        monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", named)
    assert (api.credentials().quota_project_id, api.credentials().scopes) == (named, None)


def test_all_buckets_share_one_login_and_its_connections(gcloud_file):
    gcloud_file.write_text(json.dumps(USER))
    data, requests = (gcs.GcsBucket(url).bucket.client for url in ("gs://lab", "gs://lab-requests"))
    assert data is requests and data._credentials is api.credentials()


@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"])
def test_a_variable_comes_before_the_usual_place(gcloud_file, tmp_path, monkeypatch, variable):
    gcloud_file.write_text(json.dumps(USER))
    (other := tmp_path / gcloud_file.name).write_text(json.dumps(USER | {"client_id": "other"}))
    monkeypatch.setenv(variable, str(tmp_path if variable == "CLOUDSDK_CONFIG" else other))
    assert default_login().client_id == "other"


def test_a_named_file_that_is_missing_does_not_give_another_login(gcloud_file, tmp_path, monkeypatch):
    gcloud_file.write_text(json.dumps(USER))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "gone.json"))
    with pytest.raises(DefaultCredentialsError, match=r"gone\.json was not found"):
        default_login()


def test_an_impersonated_account_gets_the_scope(gcloud_file):
    url = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/a@lab.example:generateAccessToken"
    login = {"service_account_impersonation_url": url, "source_credentials": USER}
    gcloud_file.write_text(json.dumps(login | {"type": "impersonated_service_account"}))
    assert default_login()._target_scopes == SCOPES
