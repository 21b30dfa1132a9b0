from msgspec.structs import replace

from launcher.cli.plan_view import as_markdown, as_text
from launcher.pulumi.updates import Change
from launcher.stacks.plan import Plan
from tests.support import samples

PLAN = Plan(
    stack="pod",
    changes=(Change(action="replace", type="gcp:tpu/v2Vm:V2Vm", name="tpu", properties=("a|b",), machine=True),),
    hourly_before=3.5,
    hourly_after=14.75,
    price_date="2026-06-01",
    replaces_machines=True,
    ends_run="<b>@team</b>",
    warnings=(),
)


def test_a_threatened_job_comes_first_in_a_comment_and_names_stay_text():
    comment = "\n".join(as_markdown(PLAN))
    assert comment.index("[!CAUTION]") < comment.index(r"\$3.50 now, \$14.75 after (+\$11.25)")
    assert "<b>" not in comment
    assert "@team" not in comment
    assert r"| replace | the TPU | a\|b |" in comment


def test_a_plan_names_the_size_and_the_zone_in_a_users_words():
    lease = Change(action="create", type="pulumi-python:dynamic/tpu-stacks:Lease", name="lease")
    lines = list(as_text(replace(PLAN, changes=(lease, *PLAN.changes)), samples.cluster(zone="us-central2-b")))
    assert lines[1:4] == [
        "  replace the TPU (changed: a|b)",
        "  create  the record of the stack's settings and limits",
        "Machines: spot v4-16 with 2 hosts, in us-central2-b.",
    ]


def test_an_unknown_price_is_never_shown_as_zero():
    assert "$3.50 now, unknown after." in "\n".join(as_text(replace(PLAN, hourly_after=None)))
