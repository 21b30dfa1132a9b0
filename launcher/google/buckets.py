"""Finding the data buckets of a Google Cloud project, for a computer that has none of its Pulumi state."""

import os

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError
from google.cloud.storage import Client

from launcher.common.naming import OWNER_LABEL
from launcher.common.progress import log
from launcher.google.access import PROJECT_VARIABLES
from launcher.google.api import storage_credentials


def data_buckets() -> list[str]:
    """Those that base stacks made in the project that Google's variables name, if they name one."""
    if not (project := next(filter(None, map(os.environ.get, PROJECT_VARIABLES)), None)):
        return []
    try:
        listed = list(Client(project, storage_credentials()).list_buckets(timeout=10, retry=None))
    except (GoogleAPIError, GoogleAuthError, OSError) as error:
        log.warning("Could not look for runs in project %s: %s Set LAUNCHER_BUCKET to their bucket.", project, error)
        return []
    names = [bucket.name for bucket in listed if OWNER_LABEL in bucket.labels]
    return [f"gs://{name}" for name in names if not name.startswith("tpus-requests-")]
