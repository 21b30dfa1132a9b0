"""Whole runs in one process."""

import json
import re
import sys
from types import SimpleNamespace

import jax
import pytest

from training import arguments, hardware, identity, loop
from training.checkpoint import Checkpoints
from training.errors import RunFailed, UserError
from training.metrics import Metrics

pytestmark = pytest.mark.e2e


def test_a_run_reports_everywhere_and_resumes_only_as_itself(train, tmp_path, capsys, monkeypatch):
    sent = []
    session = SimpleNamespace(log=lambda record, step: sent.append(step), finish=lambda: sent.append("finished"))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: session))
    options = "log.every=2 log.tensorboard=true log.wandb=p log.peak_tflops=1e-3 profile.start=3 sample.tokens=3"
    out = train("steps=6", "eval.every=3", *options.split())

    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert sent == [1, 2, 3, 4, 6, "finished"] == [record["step"] for record in records] + ["finished"]
    assert [record["step"] for record in records if "eval_loss" in record] == [3, 6]
    flops = hardware.flops_per_token(arguments.parse(["tiny", "model.vocab=256"]))
    assert flops == 6 * (6_448 - 3 * 16) + 6 * 16 * 16  # all weights but the norms, and half of the attention square
    assert records[-1]["mfu"] == pytest.approx(records[-1]["tokens_per_second"] * flops / 4e9)
    assert b"eval_loss" in next((out / "tensorboard").iterdir()).read_bytes()
    assert list((out / "profile").rglob("*.xplane.pb"))
    assert "sample:\n  > The " in capsys.readouterr().out
    result = json.loads((out / "result.json").read_text())
    assert result["eval_loss"] == records[-1]["eval_loss"]

    (tmp_path / "other.txt").write_text("other text " * 99)
    for change, named in (
        ("model.layers=2", "model.layers is 2, but was 1"),
        ("batch=4", "batch is 4, but was 8"),
        (f"data.train={tmp_path}/other.txt", "data.train is 1089 tokens"),
        (f"data.eval={tmp_path}/other.txt", "data.eval is set, but was not"),
        ("steps=5", "is at step 6"),
    ):
        with pytest.raises(UserError, match=re.escape(named)):
            train("steps=6", change)

    (out / "result.json").unlink()  # preempted between the last save and the end
    train("steps=6", "optimizer.lr=0.5")
    assert json.loads((out / "result.json").read_text()) == result
    assert "note: optimizer.lr is 0.5, but was 0.01" in capsys.readouterr().out


def test_weights_that_blow_up_fail_the_run_and_displace_no_checkpoint(train, tmp_path):
    out = train("steps=2")
    # Step 3's own loss is finite. Only the weights that it leaves behind are not.
    with pytest.raises(RunFailed, match=r"is (nan|inf) at step 3\. The checkpoint of step 2 is intact"):
        train("steps=9", "optimizer.lr=1e38", "checkpoint.every=1", "checkpoint.keep=2")
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["2"]
    assert not (out / "result.json").exists()


def test_a_checkpoint_that_differs_fails_the_run_and_steps_never_wait_for_themselves(train, tmp_path, monkeypatch):
    save, report, events = Checkpoints.save, loop.Reporter.report, []
    monkeypatch.setattr(
        Checkpoints, "save", lambda self, step, state, notes: save(self, step, jax.tree.map(abs, state), notes)
    )
    monkeypatch.setattr(loop.Notice, "listen", lambda self: events.append("dispatched"))
    monkeypatch.setattr(loop.Reporter, "report", lambda self, *args: (events.append(args[0]), report(self, *args)))
    with pytest.raises(RunFailed, match="is not the trained model"):
        train("steps=3")
    assert not (tmp_path / "out/result.json").exists()
    assert events == ["dispatched", "dispatched", 1, "dispatched", 2, 3]


def test_dropping_the_evaluation_data_is_refused_by_its_name():
    with pytest.raises(UserError, match=r"data\.eval is not set, but was"):
        identity.compare({"data.holdout": None}, {"data.holdout": 0.01}, "checkpoints/1")


def test_a_restart_replaces_its_own_events_and_no_other_file(tmp_path):
    theirs = {tmp_path / "tensorboard" / name for name in ("notes.txt", "events.out.tfevents.1.laptop")}
    (tmp_path / "tensorboard").mkdir()
    for file in theirs:
        file.write_text("theirs")
    config = arguments.parse(["tiny", f"output_dir={tmp_path}", "log.tensorboard=true"])
    Metrics(config, [{"step": 1, "undone": 1.0}]).close()
    (first,) = set(tmp_path.glob("tensorboard/*")) - theirs
    first.rename(first.with_name(first.name.replace("tfevents.", "tfevents.0")))  # as if from an earlier second
    Metrics(config, [{"step": 1, "redone": 1.0}]).close()
    (second,) = set(tmp_path.glob("tensorboard/*")) - theirs
    assert b"redone" in second.read_bytes()
    assert [file.read_text() for file in theirs] == ["theirs"] * 2


@pytest.mark.parametrize("failure", ["raise_exception('no system message')", "1 + 'a'"])
def test_a_prompt_that_the_template_refuses_stops_the_run_before_training(train, tmp_path, word_tokenizer, failure):
    file = word_tokenizer / "tokenizer_config.json"
    settings = json.loads(file.read_text())
    guard = "{% if messages[0].role != 'system' %}{{ " + failure + " }}{% endif %}"
    file.write_text(json.dumps(settings | {"chat_template": guard + settings["chat_template"]}))
    messages = [{"role": role, "content": "one"} for role in ("system", "user", "assistant")]
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': messages})}\n" * 9)
    with pytest.raises(UserError, match=r"sample\.prompt: the chat template of .* fails here: .*sample\.tokens=0"):
        train(f"data.train={tmp_path}/chats.jsonl", f"data.tokenizer={word_tokenizer}", "sample.tokens=2")
    assert not (tmp_path / "out/checkpoints").exists()
