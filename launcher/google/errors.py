"""What an error from Google means. Capacity and quota share a status code, so the text decides."""

import re
from collections.abc import Iterable
from enum import StrEnum

from launcher.common.errors import Forbidden, LauncherError, NoCapacity, Unavailable, UsageError


class Failure(StrEnum):
    CAPACITY = "capacity"
    PREEMPTED = "preempted while being created"
    QUOTA = "quota"
    ADDRESSES = "quota of external addresses"
    INTERNAL = "a fault on Google's side"
    PERMISSION = "permission"
    CREDENTIALS = "credentials"
    API_DISABLED = "API disabled"
    CONFIG = "config"
    ALREADY_EXISTS = "already exists"
    TRANSIENT = "transient"
    UNKNOWN = "unknown"

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    Failure.CAPACITY: "The zone has none free. Try later or add zones; for a TPU, `queued: true` waits in line.",
    Failure.PREEMPTED: "Google took the machine back while creating it. Try again with: tpus up",
    Failure.QUOTA: "Free the quota (`tpus list` shows what holds it), or ask for more at "
    "https://console.cloud.google.com/iam-admin/quotas. Spot and on-demand quotas are separate.",
    Failure.ADDRESSES: "Each host takes one of the region's external addresses. Set `externalIps: false` to need none, "
    "or ask for more at https://console.cloud.google.com/iam-admin/quotas.",
    Failure.INTERNAL: "This is a fault on Google's side, which often passes. Try again, or add zones.",
    Failure.PERMISSION: "Your account lacks a role, or the project has no access to that zone or type. "
    "To see which, run: tpus preflight",
    Failure.CREDENTIALS: "Log in with: gcloud auth application-default login",
    Failure.API_DISABLED: "Turn the APIs on with `pulumi up -s base`, then allow them a few minutes.",
    Failure.CONFIG: "Correct the stack's config. To see what Google offers, run: tpus catalog --live ACCELERATOR",
    Failure.ALREADY_EXISTS: "An interrupted create may have left it. `tpus up` adopts it; `tpus down` removes it.",
    Failure.TRANSIENT: "Google gave no answer. Check your network and try again.",
    Failure.UNKNOWN: "Check that nothing was left running with: tpus list",
}

# The first match wins.
_TEXTS = (
    (Failure.CONFIG, r"Config key \w+:"),
    (Failure.API_DISABLED, r"has not been used in project|SERVICE_DISABLED|accessNotConfigured"),
    (Failure.TRANSIENT, r"rate[ _]?limit[ _]?exceeded|Quota exceeded for quota metric .* per minute"),
    (Failure.ADDRESSES, r"IN_USE_ADDRESSES"),
    (
        Failure.QUOTA,
        r"Quota (limit )?\\?'[^']+' (has been )?(exceeded|exhausted)|QUOTA_?EXCEEDED|Quota exceeded|quota is used up",
    ),
    (Failure.PREEMPTED, r"in state PREEMPTED|failed to start due to preemption"),
    (
        Failure.CAPACITY,
        r"no more capacity|Insufficient (reserved )?capacity|ZONE_RESOURCE_POOL_EXHAUSTED|STOCKOUT"
        r"|does not have enough resources available|an internal error has occurred|no capacity came free"
        r"|INSUFFICIENT_CAPACITY|VM_MIN_COUNT_NOT_REACHED",
    ),
    (Failure.INTERNAL, r"tenant project creation|Reservation not found|is not ready|resourceNotReady|INTERNAL_ERROR"),
    (Failure.ALREADY_EXISTS, r"already exists|ALREADY_?EXISTS"),
    (Failure.CREDENTIALS, r"default credentials|invalid_grant|invalid_rapt|Reauthentication|invalid authentication"),
    (
        Failure.PERMISSION,
        r"does not have permission|access is unauthorized|Permission \S+ denied"
        r"|Required '[^']+' permission|does not have access to service account",
    ),
    (Failure.CONFIG, r"was not found in zone|Invalid value for|is not supported on pod nodes"),
)
# For a text that is not known. Several causes share each status, so it suggests advice, and is never taken as final.
_STATUSES = (
    (Failure.CREDENTIALS, r"UNAUTHENTICATED|(Error |^)401\b"),
    (Failure.PERMISSION, r"PERMISSION_DENIED|(Error |^)403\b|Error code 7\b"),
    (Failure.CONFIG, r"received a bad request|INVALID_ARGUMENT|(Error |^)40[04]\b|Error code 3\b"),
    (Failure.INTERNAL, r"Error code 1[03]\b"),
    (
        Failure.TRANSIENT,
        r"(Error |^)(429|50[0234])\b|\bUNAVAILABLE\b|timed out|timeout while|deadline.exceeded"
        r"|connection (refused|reset|aborted)|no such host|Max retries exceeded",
    ),
)
_PERMANENT = {Failure.CONFIG: UsageError, Failure.PERMISSION: Forbidden, Failure.API_DISABLED: Forbidden}


def _first_match(patterns: Iterable[tuple[Failure, str]], text: str) -> Failure | None:
    flags = re.IGNORECASE | re.MULTILINE
    return next((failure for failure, pattern in patterns if re.search(pattern, text, flags)), None)


def classify(text: str) -> Failure:
    """The cause of an error, from Pulumi's diagnostics or from the API."""
    return _first_match((*_TEXTS, *_STATUSES), text) or Failure.UNKNOWN


def error_type(text: str) -> type[LauncherError]:
    """The type says whether trying again can help. Only a text that is known makes an error permanent."""
    failure = classify(text)
    if failure in (Failure.CAPACITY, Failure.PREEMPTED):
        return NoCapacity
    if failure in (Failure.TRANSIENT, Failure.CREDENTIALS):
        return Unavailable
    return _PERMANENT[failure] if failure in _PERMANENT and _first_match(_TEXTS, text) else LauncherError


def explained(doing: str, text: str) -> LauncherError:
    """The error to raise when Google answers `text`. `doing` reads on from 'Could not'."""
    error = error_type(text)(f"Could not {doing}: {text.rstrip('. ')}. {classify(text).advice}")
    error.reason = text
    return error
