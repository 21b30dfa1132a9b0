"""What an error from Google means. Capacity and quota share a status code, so the text decides."""

import re
from enum import StrEnum

from launcher.values.errors import LauncherError, NoCapacity, Unavailable, UsageError


class Failure(StrEnum):
    CAPACITY = "capacity"
    PREEMPTED = "preempted while being created"
    QUOTA = "quota"
    PERMISSION = "permission"
    CREDENTIALS = "credentials"
    API_DISABLED = "API disabled"
    CONFIG = "config"
    ALREADY_EXISTS = "already exists"
    TRANSIENT = "transient"
    UNKNOWN = "unknown"

    @property
    def try_next_zone(self) -> bool:
        """Whether the same request may work in another zone, or in this one later."""
        return self in (Failure.CAPACITY, Failure.PREEMPTED)

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    Failure.CAPACITY: "The zone has none free. Try later or add zones; for a TPU, `queued: true` waits in line.",
    Failure.PREEMPTED: "Google took the machine back while creating it. Try again with: tpus up",
    Failure.QUOTA: "Free the quota (`tpus list` shows what holds it), or ask for more at "
    "https://console.cloud.google.com/iam-admin/quotas. Spot and on-demand quotas are separate.",
    Failure.PERMISSION: "Your account lacks a role, or the project has no access to that zone or type. "
    "To see which, run: tpus preflight",
    Failure.CREDENTIALS: "Log in with: gcloud auth application-default login",
    Failure.API_DISABLED: "Turn the APIs on with `pulumi up -s base`, then allow them a few minutes.",
    Failure.CONFIG: "Correct the stack's config. To see what Google offers, run: tpus catalog --live ACCELERATOR",
    Failure.ALREADY_EXISTS: "An interrupted create may have left it. `tpus up` adopts it; `tpus down` removes it.",
    Failure.TRANSIENT: "Google gave no answer. Check your network and try again.",
    Failure.UNKNOWN: "Check that nothing was left running with: tpus list",
}

# The first match wins. Texts come before the status codes, which several causes share.
_PATTERNS = (
    (Failure.CONFIG, r"Config key \w+:"),
    (Failure.API_DISABLED, r"has not been used in project|SERVICE_DISABLED|accessNotConfigured"),
    (Failure.TRANSIENT, r"rateLimitExceeded|RATE_LIMIT_EXCEEDED|Quota exceeded for quota metric .* per minute"),
    (Failure.QUOTA, r"Quota (limit )?\\?'[^']+' (has been )?(exceeded|exhausted)|QUOTA_?EXCEEDED|Quota exceeded"),
    (Failure.PREEMPTED, r"in state PREEMPTED"),
    (
        Failure.CAPACITY,
        r"no more capacity|Insufficient (reserved )?capacity|ZONE_RESOURCE_POOL_EXHAUSTED|STOCKOUT"
        r"|does not have enough resources available|an internal error has occurred|no capacity came free",
    ),
    (Failure.ALREADY_EXISTS, r"already exists|ALREADY_?EXISTS"),
    (
        Failure.CREDENTIALS,
        r"default credentials|invalid_grant|invalid_rapt|Reauthentication|invalid authentication|UNAUTHENTICATED"
        r"|(Error |^)401\b",
    ),
    (
        Failure.PERMISSION,
        r"does not have permission|access is unauthorized|PERMISSION_DENIED|Permission \S+ denied"
        r"|Required '[^']+' permission|does not have access to service account|(Error |^)403\b|Error code 7\b",
    ),
    (Failure.CONFIG, r"received a bad request|INVALID_ARGUMENT|Invalid value for|(Error |^)40[04]\b|Error code 3\b"),
    (
        Failure.TRANSIENT,
        r"(Error |^)(429|50[0234])\b|\bUNAVAILABLE\b|timed out|timeout while|deadline.exceeded"
        r"|connection (refused|reset|aborted)|no such host|Max retries exceeded",
    ),
)


def classify(text: str) -> Failure:
    """The cause of an error, from Pulumi's diagnostics or from the API."""
    flags = re.IGNORECASE | re.MULTILINE
    return next((failure for failure, pattern in _PATTERNS if re.search(pattern, text, flags)), Failure.UNKNOWN)


def explained(doing: str, text: str) -> LauncherError:
    """The error to raise when Google answers `text`. `doing` reads on from 'Could not'."""
    failure = classify(text)
    reason = f"{text.rstrip('. ')}."
    message = f"Could not {doing}: {reason} {failure.advice}"
    if failure.try_next_zone:
        return NoCapacity(message, reason)
    if failure in (Failure.TRANSIENT, Failure.CREDENTIALS):
        return Unavailable(message)
    return UsageError(message) if failure is Failure.CONFIG else LauncherError(message)
