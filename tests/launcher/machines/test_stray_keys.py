import pytest
import yaml

from launcher.common.errors import UsageError
from launcher.machines.stray_keys import refuse_stray_keys
from tests.support.rig import CHECKOUT

FILE = "config:\n  tpu-stacks:accelerator: v4-8\n"


@pytest.mark.parametrize(
    ("line", "right"),
    [
        ("tpu-stacks:maxHours: 1", "tpu-stacks:maxHours"),
        ("maxHours: 1", "tpu-stacks:maxHours"),
        ("max_hours: 1", "tpu-stacks:maxHours"),
        ("gcp:project: lab", "gcp:project"),
        ("Config:\n  tpu-stacks:maxHours: 1", "tpu-stacks:maxHours"),
        ("tpu-stacks:\n  idleMinutes: 1", "tpu-stacks:idleMinutes"),
        ("  tpu_stacks:maxHours: 1", "tpu-stacks:maxHours"),
        ("  TPU-Stacks:maxhours: 1", "tpu-stacks:maxHours"),
        ("  tpus:maxHour: 1", "tpu-stacks:maxHours"),
        ("  tup-stack:secrets: [A]", "tpu-stacks:secrets"),
        ("  tpu-stacks::spot: false", "tpu-stacks:spot"),
        ("  gcp:zones: [us-central2-b]", "tpu-stacks:zones"),
        ("  my-project:maxHours: 1", "tpu-stacks:maxHours"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_with_its_right_spelling(line, right):
    with pytest.raises(UsageError, match=f"write it as {right}, indented"):
        refuse_stray_keys(yaml.safe_load(FILE + line))


def test_a_stray_key_like_none_of_ours_is_to_be_removed():
    with pytest.raises(UsageError, match=r"Config key ttl: .*remove it"):
        refuse_stray_keys(yaml.safe_load(FILE + "ttl: 1"))


def test_the_keys_of_pulumi_and_of_providers_pass():
    theirs = "  gcp:project: lab\n  gcp:region: r\n  gcp:zone: z\n  pulumi:tags: {a: b}\n  maxHours: 1\n"
    refuse_stray_keys(yaml.safe_load(f"encryptionsalt: v1\nenvironment: [lab]\n{FILE}{theirs}"))


@pytest.mark.parametrize("file", sorted(CHECKOUT.glob("stacks/*.yaml")), ids=lambda file: file.stem)
def test_a_shipped_hint_that_loses_its_indent_with_its_comment_sign_is_an_error_for_pulumi_too(file):
    """Pulumi erases an unindented last line when it adds a salt to the file, before the program can see it."""
    text = file.read_text()
    for hint in (line for line in text.splitlines() if line.startswith("  # ")):
        refuse_stray_keys(yaml.safe_load(text.replace(hint, hint.replace("# ", "", 1))))
        with pytest.raises(yaml.YAMLError):
            yaml.safe_load(text.replace(hint, hint.removeprefix("  # ")))


@pytest.mark.parametrize("key", ["GCP:project", "gcp:Project", "gcp:projectId"])
def test_a_misspelt_project_is_refused_and_not_left_to_the_default(key):
    with pytest.raises(UsageError, match="write it as gcp:project"):
        refuse_stray_keys({"config": {key: "mine"}})
