import subprocess

import pytest

from launcher.common.errors import UsageError
from launcher.experiments import parameters
from launcher.experiments.parameters import read_sets

SETS = [{"lr": "1e-3", "note": "a, é"}, {"lr": "0.10", "note": "true"}]
SLY = """a  b "c" 'd' $(echo e) `echo f`; * \\ {x} $HOME\n"""


def test_axes_make_a_grid_for_each_set():
    axes = [parameters.axis("lr=1e-3, 3e-4"), parameters.axis('shape="2,2"')]
    assert parameters.combine([{"on": True}, {"on": None}], axes) == [
        {"on": on, "lr": lr, "shape": "2,2"} for on in ("true", "null") for lr in ("1e-3", "3e-4")
    ]


@pytest.mark.parametrize(
    "text",
    [
        'lr,note\n1e-3,"a, é"\n0.10,true',
        '\ufefflr,note\r\n1e-3,"a, é"\r\n\r\n,\r\n0.10,true\r\n',
        "sep=;\nlr;note;\n1e-3;a, é;\n0.10;true;\n",
        "\n lr \tnote\r1e-3\t a, é \r0.10\ttrue\r",
        '\ufeff{"lr": 1e-3, "note": "a, é"}\r\n\r\n{"note": true, "lr": 0.10}',
        '[\n {"lr": 1e-3, "note": "a, \\u00e9"},\n {"lr": 0.10, "note": true}\n]\n',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "sets").write_bytes(text.encode())
    assert parameters.combine(read_sets(tmp_path / "sets"), []) == SETS


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"lr;b\n0,001;8\n", "line 2: is 0,001 a number or a list"),
        (b"My sweep\nlr,b\n1,2\n", "must be the header"),
        (b"Sweep,\nlr,b\n1,2\n", "must be the header"),
        (b"0.1,8\n0.2,8\n", "cannot name a parameter"),
        (b"lr,b\n1,\n", "line 2: b has no value"),
        (b"lr,LR\n1,2\n", "given twice"),
        (b'lr\n"1\n2\n', "Fix its quotes"),
        (b"lr,b\n", "holds no parameter set"),
        (b'{"lr": 1}\n{"b": 2}\n', "sets 1 and 2 differ"),
        (b'{"lr": 1}\n{"lr": }\n', "line 2"),
        (b'{"lr": 1}\n3\n', "line 2: a parameter set is an object"),
        ("lr\n1\n".encode("utf-16"), "not text in UTF-8"),
        (b"lr\n" + b"1\n" * 1001, "1,001 parameter sets"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(tmp_path, data, words):
    (tmp_path / "sets").write_bytes(data)
    with pytest.raises(UsageError, match=words):
        parameters.combine(read_sets(tmp_path / "sets"), [])


def test_a_huge_grid_is_refused_before_it_is_built():
    with pytest.raises(UsageError, match="a sweep takes 1,000"):
        parameters.combine([], [(f"p{n}", range(100)) for n in range(9)])


@pytest.mark.parametrize(
    "words",
    [
        ["printf", "%s", "<{x}>{y}"],
        ["printf %s \\<{x}\\>{y}"],
        ["printf %s '<{X}>{y}'"],
        ['''printf "%.0s%s" "it's \\"" "<{x}>{y}"'''],
        ["printf %.0s%s 'a\\' '<'{x}'>{y}'"],
        ["bash", "-c", 'printf %s "<{x}>{y}"'],
    ],
)
def test_a_value_stays_text_wherever_it_goes(words):
    command = parameters.command(words, {"x": SLY})
    argv = command if len(command) > 1 else ["bash", "-c", *command]
    env = {"PATH": "/usr/bin:/bin", **parameters.environment({"x": SLY})}
    assert subprocess.run(argv, env=env, capture_output=True, text=True).stdout == f"<{SLY}>{{y}}"


def test_parameters_and_placeholders_must_meet():
    parameters.check_used(["lr", "model.width"], ["""python -c 'print(f"is {x}")' --lr {lr} $SWEEP_MODEL_WIDTH"""])
    with pytest.raises(UsageError, match="Nothing uses the parameter lr"):
        parameters.check_used(["lr"], ["python t.py ${lr}"])
    with pytest.raises(UsageError, match=r"has \{lrr\}, and there is no such parameter. Did you mean lr"):
        parameters.check_used(["lr"], ["python", "t.py", "{lr}", "--also={lrr}"])


@pytest.mark.parametrize(
    ("text", "said"),
    [("lr,b\n1,2\n# 3,4\n", "line 3 starts with #"), ('// rates\n{"lr": 1, "b": 2}\n', "not valid JSON.*line 1")],
)
def test_a_comment_in_a_file_is_named_and_never_run(tmp_path, text, said):
    (tmp_path / "sets").write_text(text)
    with pytest.raises(UsageError, match=said):
        read_sets(tmp_path / "sets")


def test_a_quoted_value_may_start_like_a_comment(tmp_path):
    (tmp_path / "sets").write_text('colour\n"#fff"\n')
    assert read_sets(tmp_path / "sets") == [{"colour": "#fff"}]
