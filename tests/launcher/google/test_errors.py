import pytest

from launcher.common.errors import is_permanent
from launcher.google.errors import Failure, classify, explained
from tests.standins import texts

PLACE = {"zone": "us-central1-c", "region": "us-central1", "type": "v6e-1", "project": "p"}
PERMANENT = {"permission", "zone", "not offered"}
BY_STATUS = {"aborted", "internal error", "unknown request", "unavailable"}  # their words alone say nothing
MEANINGS = {
    **dict.fromkeys(("capacity", "reserved capacity", "internal", "insufficient"), Failure.CAPACITY),
    **dict.fromkeys(("quota", "zone quota"), Failure.QUOTA),
    **dict.fromkeys(("permission", "zone"), Failure.PERMISSION),
    "preempted": Failure.PREEMPTED,
    **dict.fromkeys(("not offered", "unknown request"), Failure.CONFIG),
    **dict.fromkeys(("tenant project", "reservation", "aborted", "internal error", "not ready"), Failure.INTERNAL),
    "addresses": Failure.ADDRESSES,
    "unknown": Failure.UNKNOWN,
    **dict.fromkeys(("unavailable", "rate limit"), Failure.TRANSIENT),
}


@pytest.mark.parametrize("kind", texts.TPU)
def test_tpu_errors_alone_and_as_pulumi_wraps_them(kind):
    code, text = texts.TPU[kind]
    start = "Error waiting to create Vm: Error code {}, message: " if code < 100 else "googleapi: Error {}: "
    said = [head + text.format(**PLACE) for head in [start.format(code), *[""] * (kind not in BY_STATUS)]]
    assert {(classify(each), is_permanent(explained("create", each))) for each in said} == {
        (MEANINGS[kind], kind in PERMANENT)
    }


@pytest.mark.parametrize("kind", texts.COMPUTE)
def test_compute_errors(kind):
    code, text = texts.COMPUTE[kind]
    said = (f"Error {code}: " if isinstance(code, int) else f"{code}: ") * (kind in BY_STATUS) + text.format(**PLACE)
    assert (classify(said), is_permanent(explained("start", said))) == (MEANINGS[kind], kind in PERMANENT)


@pytest.mark.parametrize("status", ["Error 400:", "Error 403:", "Error 404:", "Error code 3,", "Error code 7,"])
def test_a_status_alone_is_never_permanent(status):
    assert not is_permanent(explained("create", f"{status} something new"))


@pytest.mark.parametrize("kind", texts.TPU)
def test_our_advice_does_not_change_the_meaning_of_an_error_that_passes_through_pulumi(kind):
    code, text = texts.TPU[kind]
    error = explained("queue", f"Error {'code ' * (code < 100)}{code}: {text.format(**PLACE)}")
    assert type(explained("create", str(error))) is type(error)


def test_too_few_addresses_advises_to_do_without():
    assert "`externalIps: false`" in str(explained("create", texts.TPU["addresses"][1]))


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("googleapi: Error 403: " + texts.DISABLED.format(api="Cloud TPU API"), Failure.API_DISABLED),
        ("ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", Failure.CAPACITY),
        ("googleapi: Error 409: Resource 'nodes/n' already exists", Failure.ALREADY_EXISTS),
        ("google: could not find default credentials", Failure.CREDENTIALS),
        ("Error 403: Rate Limit Exceeded, rateLimitExceeded", Failure.TRANSIENT),
        ("timeout while waiting for state to become 'done: true'", Failure.TRANSIENT),
        ('Error 400: "StopNode" is not supported on pod nodes', Failure.CONFIG),
        ("Error code 8, message: something new", Failure.UNKNOWN),
    ],
)
def test_other_errors(text, failure):
    assert classify(text) is failure
    assert failure.advice
