"""The user's application default credentials."""

import os
import warnings
from functools import cache
from pathlib import Path

import google.auth
from google.auth.credentials import Credentials, with_scopes_if_required
from google.oauth2.credentials import Credentials as UserCredentials

SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)


def _login_file() -> Path:
    """Where Google documents that its tools look."""
    folder = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud")
    return Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or folder / "application_default_credentials.json")


@cache
def default_login() -> Credentials:
    """For a login that gcloud made, `google.auth.default` would also start gcloud, only to ask for its project.

    As in Pulumi's provider, only a variable names a quota project. gcloud stores whichever project it had selected at
    login, and Google then refuses every API that is off there.
    """
    with warnings.catch_warnings(action="ignore"):  # advice on quota projects, which preflight gives when it matters
        file = _login_file()
        found = google.auth.load_credentials_from_file(file) if file.is_file() else google.auth.default(scopes=SCOPES)
    login: Credentials = with_scopes_if_required(found[0], SCOPES)
    if isinstance(login, UserCredentials):
        login = login.with_quota_project(os.environ.get("GOOGLE_CLOUD_QUOTA_PROJECT"))
    return login
