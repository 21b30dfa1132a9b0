"""The workflow that Cloud Scheduler starts every minute."""

import pytest

from pulumi_tpu_stacks.releaser import WORKFLOW
from tests.standins.web import Reply
from tests.standins.workflows import Execution, Raised

NOW = 1000


def run(answers, deadline=0, **more):
    """The targets that were asked to release, and whether the run failed."""
    released = []

    def send(method, url):
        released.extend([url] if method == "DELETE" else [])
        return answers.get(url.partition("?")[0], Reply(code=404 if method == "GET" else 200))

    argument = {"deadline": deadline, "orders": ["budget", "idle"], "method": "DELETE", "targets": ["a", "b"], **more}
    try:
        Execution(send, NOW).run(WORKFLOW.read_text(), argument)
    except Raised:
        return released, True
    return released, False


@pytest.mark.parametrize("kind", ["application/octet-stream", "text/plain", "application/json"])
def test_an_order_takes_effect_at_its_time_whatever_its_content_type(kind):
    assert run({"idle": Reply(b'{"at": 1000.5}', headers={"Content-Type": kind})}) == ([], False)
    assert run({"idle": Reply(b'{"at": 1000}', headers={"Content-Type": kind})}) == (["a", "b"], False)


@pytest.mark.parametrize("trouble", [Reply(code=503), Reply(code=403), Reply(b"{"), Reply(b"{}")])
def test_an_unreadable_order_releases_nothing_and_blocks_no_other_limit(trouble):
    assert run({"budget": trouble}) == ([], True)
    assert run({"budget": trouble, "idle": Reply(b'{"at": 1}')}) == (["a", "b"], True)
    assert run({"budget": trouble, "idle": trouble}, deadline=999)[0] == ["a", "b"]


def test_one_failed_release_does_not_spare_the_others_and_a_missing_machine_is_no_failure():
    assert run({"a": Reply(code=500)}, deadline=1) == (["a", "b"], True)
    assert run({"a": Reply(code=404)}, deadline=1) == (["a", "b"], False)


def test_every_target_is_released_in_every_zone():
    assert run({}, deadline=1, zones=["east/", "west/"]) == (["east/a", "east/b", "west/a", "west/b"], False)
