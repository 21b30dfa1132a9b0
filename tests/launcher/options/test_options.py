from datetime import datetime

import pytest

from launcher.common.errors import UsageError
from launcher.common.units import parse_duration, parse_time
from launcher.options.merge import Options, check, with_defaults
from launcher.options.values import parse_env


@pytest.mark.parametrize("name", ["HF_TOKEN", "wandb_api_key", "KAGGLE_KEY", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD"])
def test_a_credential_is_refused_in_env_without_repeating_it(name):
    with pytest.raises(UsageError, match=f"--secret {name}") as refusal:
        check(Options(env={name: "hunter2"}))
    assert "hunter2" not in str(refusal.value)


def test_names_that_only_resemble_credentials_pass():
    env = dict.fromkeys(["MAX_TOKENS", "TOKENIZERS_PARALLELISM", "EOS_TOKEN", "SORT_KEY", "HF_TOKEN_PATH"], "1")
    assert check(Options(env=env)).env == env


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"notify": ("https://hooks.example/hunter2",)}, "not its value"),
        ({"secrets": ("A=hunter2",)}, "not its value"),
        ({"secrets": ("a-b",)}, "letters, digits and _"),
        ({"pip": ("git+https://me:hunter2@example.com/x",)}, "holds a credential"),
        ({"env": {"LAUNCHER_RUN": "x"}}, "reserved"),
        ({"env": {"A B": "x"}}, "not a variable's name"),
        ({"name": "../x"}, "cannot name a run"),
        ({"max_cost": float("nan")}, "above 0"),
        ({"max_restarts": -1}, "negative"),
        ({"collect": ("~/out/*",)}, "inside the job's folders"),
        ({"command": " "}, "empty"),
    ],
)
def test_bad_options_are_explained(fields, advice):
    with pytest.raises(UsageError, match=advice) as refusal:
        check(Options(**fields))
    assert "hunter2" not in str(refusal.value)


def test_env_values_may_hold_anything():
    assert parse_env(["A=b=c", "B=", "C= $x\n"]) == {"A": "b=c", "B": "", "C": " $x\n"}


def test_the_projects_defaults_are_added_to_or_replaced(tmp_path):
    table = (
        '[tool.tpu-stacks]\r\ncommand = "python a.py"\r\nsecrets = ["A"]\r\nenv = {X = 1, Y = "y"}\r\ncollect = "*.pt"'
    )
    (tmp_path / "pyproject.toml").write_text(table, "utf-8-sig")
    merged = with_defaults(Options(secrets=("B", "A"), env={"Y": "z"}), tmp_path)
    assert (merged.words, merged.secrets, merged.collect) == (("python a.py",), ("A", "B"), ("*.pt",))
    assert merged.env == {"X": "1", "Y": "z"}
    assert with_defaults(Options(command=("ls", "-l")), tmp_path).words == ("ls", "-l")


@pytest.mark.parametrize(
    ("line", "advice"), [("Secret = []", "Did you mean secrets"), ("python = 3.10", "python"), ("=", "not valid TOML")]
)
def test_a_mistake_in_the_defaults_is_named(tmp_path, line, advice):
    (tmp_path / "pyproject.toml").write_text(f"[tool.tpu-stacks]\n{line}\n")
    with pytest.raises(UsageError, match=advice):
        with_defaults(Options(), tmp_path)


def test_times_and_durations():
    now = datetime(2027, 1, 31, 22, 30)
    assert parse_time("22:00", now) == datetime(2027, 2, 1, 22).timestamp()
    assert parse_time("23:00", now) == datetime(2027, 1, 31, 23).timestamp()
    assert [parse_duration(text) for text in ("90", "1.5H", "15m")] == [90, 5400, 900]
    for text in ("25:00", "2020-01-01T00:00", "soon"):
        with pytest.raises(UsageError):
            parse_time(text, now)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[tool.tpu_stacks]\njax = false", r"Spell it \[tool.tpu-stacks\]"),
        ("[tool.TPU-Stacks]\n[tool.tpu-stacks]", "Spell it"),
        ("[tools.tpu-stacks]", "Spell it"),
        ("[tpu-stacks]", "Spell it"),
        ("tool = 3", "must be a table"),
        ("[tool]\ntpu-stacks = 3", "Fix that value"),
    ],
)
def test_a_table_that_would_be_ignored_is_refused(tmp_path, text, said):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(UsageError, match=said):
        with_defaults(Options(), tmp_path)


def test_a_number_in_env_keeps_its_spelling(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.tpu-stacks]\nmax-cost = 2.50\nenv = {V = 3.10, LR = 1e-4}")
    merged = with_defaults(Options(), tmp_path)
    assert (merged.env, merged.max_cost) == ({"V": "3.10", "LR": "1e-4"}, 2.5)
