import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.host.steps import MOST_POINTS, Steps, parse

READ = {
    "plain": ("step 12 | loss 2.3", (12, None, "2.3", None)),
    "built-in": ("step 20/300 | loss 3.1416 | 5120 tok/s | lr 3.00e-04", (20, 300, "3.1416", "5120 tok/s")),
    "nan": ("step 7 | loss nan", (7, None, "nan", None)),
    "exponent": ("step 7 | loss 1e-3", (7, None, "0.001", None)),
    "infinite": ("Step: 7, Loss: -Inf", (7, None, "-inf", None)),
    "commas": ("step 12,500 / 100,000 loss=0.5", (12500, 100000, "0.5", None)),
    "nanoGPT": ("iter 40: loss 3.0712, time 211.32ms, mfu 3.52%", (40, None, "3.0712", None)),
    "nanoGPT estimate": ("step 250: train loss 1.9634, val loss 2.0671", (250, None, "1.9634", None)),
    "nanochat": (
        "step 00010/21400 (0.05%) | loss: 9.812345 | lrm: 1.00 | dt: 480.10ms | tok/sec: 1,092,041 | mfu: 48.1",
        (10, 21400, "9.812345", "1,092,041 tok/s"),
    ),
    "MaxText": (
        "I0131 12:00:01.5 1400 metric_logger.py:179] completed step: 14, seconds: 0.511, TFLOP/s/device: 150.2, "
        "Tokens/s/device: 16031.311, total_weights: 65536, loss: 9.871",
        (14, None, "9.871", "16031.311 tokens/s/device"),
    ),
    "Megatron": (
        " iteration      100/    5000 | consumed samples: 800 | elapsed time per iteration (ms): 951.2 | "
        "lm loss: 6.5E+00 | loss scale: 1.0 |",
        (100, 5000, "6.5", None),
    ),
    "colours": ("\x1b[31mstep: 10  \x1b[32mloss:  8.1234  \x1b[33mmemory: 9.3GiB", (10, None, "8.1234", None)),
    "tqdm": (" 45%|████▌     | 450/1000 [02:11<02:40,  3.40it/s, loss=0.31]", (450, 1000, "0.31", "3.40 it/s")),
    "Lightning": (
        "Epoch 2:  10%|█         | 30/300 [00:08<01:12, 3.75it/s, v_num=1, val_loss=2.150, train_loss=2.190]",
        (630, None, "2.19", "3.75 it/s"),
    ),
    "Lightning per step": (
        "Epoch 0:   1%|          | 1/115 [00:02<05:40,  2.99s/it, v_num=0, train/loss_step=12.90]",
        (1, None, "12.9", "2.99 s/it"),
    ),
    "JSON": ('{"loss": 2.5e-1, "step": 30, "tokens_per_second": 900.5}', (30, None, "0.25", "900.5 tokens/s")),
    "JSON NaN": ('{"trainer/global_step": 30.0, "train/loss": NaN}', (30, None, "nan", None)),
    "parts first": ("step 3 z_loss=0.0001 aux_loss=0.02 loss=4.5", (3, None, "4.5", None)),
    "tensor": ("global_step=3 loss=tensor(4.5, device='cuda:0')", (3, None, "4.5", None)),
}
IGNORED = [
    "eval at step 20: loss 3.2000",
    "step 20 | val loss 3.2",
    "step 20 | eval/mean_loss=3.2 | validation_loss: 3.3",
    "Validation DataLoader 0:  50%|█████     | 5/10 [00:01<00:01, 4.1it/s, loss=0.4]",
    "Epoch 4:   0%|          | 0/100 [00:00<?, ?it/s, v_num=0, train_loss=0.419]",
    "{'max_steps': 1000, 'warmup_steps': 10, 'z_loss': 0.0001}",
    "step 5 took 3 s, so no loss is known",
    "loss 2.3",
    pytest.param("loss 1 step" + " " * 1980, id="padding that a careless pattern takes minutes over"),
    "step 1234567890123456789012 | loss 2",
]


@pytest.mark.parametrize("trainer", READ)
def test_reads_the_lines_that_trainers_print(trainer):
    line, expected = READ[trainer]
    assert parse(line.encode()) == expected


@pytest.mark.parametrize("line", IGNORED)
def test_evaluations_and_settings_are_not_steps(line):
    assert parse(line.encode()) is None


@pytest.mark.parametrize("loss", ["2.723", "'2.723'"])
def test_hugging_face_loss_takes_its_step_from_the_bar(loss):
    steps = Steps()
    output = (
        "\r  8%|▊   | 459/6103 [18:52<3:52:05,  2.47s/it]\r  8%|▊   | 460/6103 [18:54<3:52:06,  2.47s/it]"
        f"\r        \r{{'loss': {loss}, 'grad_norm': 8.75, 'learning_rate': 4.868e-05, 'epoch': 0.02}}\n"
        "\r 50%|██  | 5/10 [00:01<00:01, 4.10it/s]\x1b[A\r{'eval_loss': 2.9, 'eval_steps_per_second': 4.1}\n"
        "{'train_runtime': 9.1, 'train_steps_per_second': 3.0, 'train_loss': 3.5, 'epoch': 1.0}\n"
    )
    for byte in output.encode():
        steps.feed(bytes([byte]), 5.0)
    assert steps.points == [(5.0, 460, "2.723")]
    assert (steps.latest["total"], steps.latest["speed"]) == (6103, "2.47 s/it")


def test_hugging_face_loss_takes_its_step_from_the_bar_below_when_the_one_above_is_behind():
    steps = Steps()
    bar = "\r 15%|█▌  | {}/1000 [00:00<00:05, 315.36it/s]".format
    steps.feed(f"{bar(151)}\r      \r{{'loss': '3.728', 'epoch': '5'}}\n{bar(160)}{bar(163)}\r".encode(), 5.0)
    assert steps.points == [(5.0, 160, "3.728")]
    assert (steps.latest["first_step"], steps.latest["step"]) == (160, 160)


def test_a_long_curve_is_thinned_evenly_and_keeps_both_ends():
    steps = Steps()
    for step in range(1, 5001):
        steps.feed(b"step %d | loss 1.5\n" % step, float(step))
    kept = [step for _, step, _ in steps.points]
    assert MOST_POINTS / 2 <= len(kept) <= MOST_POINTS
    assert kept == [*range(1, 5000, 8), 5000]


def test_a_flood_keeps_its_first_and_last_step_and_no_cut_line():
    for padding in range(0, 24, 3):
        steps = Steps()
        steps.feed(
            b"".join(b"step %d | loss 1\neval at step 0: loss 9\n" % n for n in range(1, 2001)) + b" " * padding, 0
        )
        assert (steps.latest["first_step"], steps.latest["step"]) == (1, 2000)
        assert {loss for *_, loss in steps.points} == {"1.0"}


@given(st.lists(st.sampled_from([b"step", b"loss", b" ", b"1", b",", b".", b"e", b"/", b"|", b"\xff", b"\r", b"nan"])))
def test_no_output_breaks_the_supervisor(words):
    steps = Steps()
    steps.feed(b"".join(words) + b"\nstep 3 loss 2\n", 1.0)
    assert steps.points[-1] == (1.0, 3, "2.0")


@pytest.mark.parametrize(
    "bar",
    [
        "\r\x1b[1m 3/10\x1b[0m \x1b[32m━━━━━━\x1b[0m \x1b[1m0s\x1b[0m 5ms/step - loss: nan\b\b\r",
        " 3/10 [========>.....................] - ETA: 0s - 5ms/step - loss: nan\n",
        "3/10 - 0s - 5ms/step - accuracy: 0.1 - loss: nan - val_loss: 2.0\n",
    ],
)
def test_keras_counts_on_through_its_epochs(bar):
    steps = Steps()
    steps.feed(f"Epoch 2/4\n{bar}".encode(), 1)
    assert [steps.latest[key] for key in ("step", "total", "loss", "speed")] == [13, 40, "nan", "5ms/step"]


FORMS = (
    "step {step}/{total} | loss {loss}",
    "Step {step:,} of {total:,}: train_loss={loss}, val_loss=9.9",
    '{{"global_step": {step}, "z_loss": 7, "loss": {loss}}}',
    "\x1b[32miter {step}\x1b[0m: loss {loss}, time 12.5ms",
    " 50%|#####     | {step}/{total} [00:01<00:01, 9.9it/s, loss={loss}]",
)


@given(
    st.sampled_from(FORMS),
    st.lists(st.tuples(st.integers(0, 10**9), st.floats(width=32)), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 80),
)
def test_steps_and_losses_are_read_as_printed_wherever_reads_end(form, printed, ending, size):
    data = "".join(form.format(step=step, total=10**9, loss=loss) + ending for step, loss in printed).encode()
    steps = Steps()
    for start in range(0, len(data), size):
        steps.feed(data[start : start + size], 0)
    assert [point[1:] for point in steps.points] == [(step, repr(loss)) for step, loss in printed]
