"""Each library's checkpoints, judged by what it writes last. The layouts are those of the libraries' sources."""

import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from launcher.host.formats import is_whole
from launcher.runs.checkpoints.layouts import File, find, unfinished_renames


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr(zipfile.ZipInfo("data.pkl"), bytes(range(256)))
    return buffer.getvalue()


def hdf5(size=200):
    return (b"\x89HDF\r\n\x1a\n".ljust(40, b"\0") + struct.pack("<Q", size)).ljust(size, b"\0")


ZIP, TORN = zipped(), zipped()[:-9]
COMMITTED = json.dumps({"init_timestamp_nsecs": 1, "commit_timestamp_nsecs": 2}).encode()


def listed(contents):
    """Written a second apart, in the order given."""
    return {path: File(len(data), float(at)) for at, (path, data) in enumerate(contents.items())}


def chosen(contents, dedicated=True, on_disk=False):
    found = find(listed(contents), lambda path, start, size: contents[path][start : start + size], dedicated, on_disk)
    return next(((each.name, each.step) for each in found if each.is_complete()), None)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.pt", ZIP),
        ("a.weights.h5", hdf5()),
        ("a.safetensors", safetensors.numpy.save({"w": np.ones(9), "b": np.ones(2)}, {"by": "test"})),
        ("a.pkl", pickle.dumps(list(range(40)))),
        ("a.json", json.dumps({"a": {"b": [1]}, "c": 2}).encode()),
    ],
)
def test_a_file_that_is_cut_anywhere_is_not_taken_for_whole(name, data):
    def judge(size):
        return is_whole(name, size, lambda start, length: data[:size][start : start + length])

    assert judge(len(data)) is True
    assert [size for size in range(len(data)) if judge(size)] == []
    assert judge(len(data) - 1) is False


@pytest.mark.parametrize("dedicated", [True, False], ids=["checkpoint folder", "working folder"])
@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (
            {"out/checkpoint-9/trainer_state.json": b"{}", "out/checkpoint-10/model.safetensors": b"x"}
            | {"out/checkpoint-11/trainer_state.json": b'{"log": [', "out/trainer_state.json": b"{}"},
            ("out/checkpoint-9/", 9),
        ),
        (
            {f"lightning_logs/version_{v}/checkpoints/epoch={v}-step={v}0.ckpt": ZIP for v in (1, 2)}
            | {"lightning_logs/version_3/checkpoints/epoch=3-step=30.ckpt": TORN, "lightning_logs/hparams.yaml": b"a"},
            ("lightning_logs/version_2/checkpoints/epoch=2-step=20.ckpt", 20),
        ),
        ({"epoch=1-step=5.ckpt": ZIP, "last.ckpt": ZIP, "best.ckpt": ZIP}, ("last.ckpt", None)),
        ({"last.ckpt": ZIP, "epoch=1-step=5.ckpt": ZIP}, ("epoch=1-step=5.ckpt", 5)),
        ({"backup/latest.weights.h5": hdf5(), "backup/training_metadata.json": b"{}"}, ("backup/", None)),
        ({"latest.weights.h5": hdf5(), "training_metadata.json": b"{}"}, ("", None)),
        ({"backup/training_metadata.json": b"{}", "backup/latest.weights.h5": hdf5()[:99]}, None),
        ({"weights.03-0.52.keras": ZIP, "weights.12-0.31.keras": ZIP}, ("weights.12-0.31.keras", 12)),
        ({"step-5/.metadata": b"x", "step-6/__0_0.distcp": b"x", "step-6/.metadata.tmp": b"x"}, ("step-5/", 5)),
        ({"3/_CHECKPOINT_METADATA": COMMITTED, "4/_CHECKPOINT_METADATA": b'{"init_timestamp_nsecs": 1}'}, ("3/", 3)),
        ({"gpt2_10/commit_success.txt": b"", "gpt2_9/commit_success.txt": b""}, ("gpt2_10/", 10)),
        ({"exp_1/7/commit_success.txt": b"", "exp_1/7/item/commit_success.txt": b""}, ("exp_1/7/", 7)),
        ({"ckpt.pt": ZIP, "config.json": b"{}", "train.log": b"x", "ckpt.pt.tmp": b"x"}, ("ckpt.pt", None)),
        ({"model.pt": ZIP, "optimizer.pt": ZIP}, ("model.pt", None)),
        ({"outputs/2027-01-01/12-00-00/resnet50.pth": ZIP}, ("outputs/2027-01-01/12-00-00/resnet50.pth", None)),
        ({"ckpt_100.pt": ZIP, "ckpt_20.pt": ZIP, "ckpt_300.pt": b""}, ("ckpt_100.pt", 100)),
        (
            {"checkpoint-2/pytorch_model_fsdp_0/.metadata": b"x", "checkpoint-2/trainer_state.json": b"{}"}
            | {"checkpoint-3/global_step3/.metadata": b"x"},
            ("checkpoint-2/", 2),
        ),
        ({"out/cifar-10/ckpt.pt": ZIP}, ("out/cifar-10/ckpt.pt", None)),
        ({"model_100/a.pt": ZIP, "model_200/a.pt": ZIP}, None),
        ({"100/commit_success.txt": b"", "best/150/commit_success.txt": b""}, ("100/", 100)),
        ({"wandb_id.txt": b"x"}, None),
        ({"best-5.pt": ZIP}, ("best-5.pt", 5)),
        ({"args.yaml": b"a", "events.out.tfevents.1": b"x", "step_5.png": b"x", "model_config.json": b"{}"}, None),
        ({"step_100/model.pt": ZIP, "8.orbax-checkpoint-tmp/commit_success.txt": b""}, None),
    ],
)
def test_the_newest_complete_checkpoint_is_chosen(contents, expected, dedicated):
    assert chosen(contents, dedicated) == expected


def test_data_in_the_working_folder_is_no_checkpoint():
    data = {"data/train.bin": b"x", "data/meta.pkl": pickle.dumps(1), "progress.txt": b"7"}
    assert (chosen(data, dedicated=False), chosen({"progress.txt": b"7"})) == (None, ("progress.txt", None))


def test_the_oldest_orbax_counts_only_where_a_rename_is_atomic():
    files = {"checkpoint_5/_METADATA": b"{}"}
    assert (chosen(files, on_disk=True), chosen(files)) == (("checkpoint_5/", 5), None)


@pytest.mark.parametrize("temporary", ["20.orbax-checkpoint-tmp", "tmp-checkpoint-20", "tmp", ".staging"])
def test_a_marker_that_a_rename_moved_before_the_data_does_not_count(temporary):
    files = {"10/commit_success.txt": b"", "10/data": b"x", f"{temporary}/data": b"x", "20/commit_success.txt": b""}
    assert (chosen(files), unfinished_renames(listed(files))) == (("10/", 10), {"20/": f"{temporary}/"})


@pytest.mark.parametrize(
    "others",
    [
        {"20.tmp-1/a": b"x", "20.tmp-1/b": b"x", "20.tmp-1/c": b"x"},
        {"30.tmp/c": b"x"},
        {"10/a": b"x", "tmp/scratch": b"x"},
    ],
    ids=["an earlier try at the same step", "another step", "scratch"],
)
def test_a_temporary_folder_that_was_left_behind_spoils_nothing(others):
    assert chosen(others | {"20/a": b"x", "20/b": b"x", "20/commit_success.txt": b""}) == ("20/", 20)


def test_a_rename_to_a_name_with_no_step_is_found_too():
    assert unfinished_renames(listed({"last.tmp/shard": b"x", "last/.metadata": b"x"})) == {"last/": "last.tmp/"}


def test_a_stray_file_in_the_checkpoint_folder_gives_no_step():
    assert chosen({"preds_50.npy": b"x"}) == ("preds_50.npy", None)


NAMINGS = {  # a save's file, when it is whole, and when it is torn
    "{step}/commit_success.txt": (b"", None),
    "step_{step:08}/commit_success.txt": (b"", None),
    "gpt2-124m/checkpoint-{step}/trainer_state.json": (b"{}", b"{"),
    "ckpt_{step}.pt": (ZIP, TORN),
    "model-v2-step{step}.ckpt": (ZIP, TORN),
    "epoch=3-step={step}.ckpt": (ZIP, TORN),
    "{step}.weights.h5": (hdf5(), hdf5()[:-1]),
}


@given(st.sampled_from(sorted(NAMINGS)), st.dictionaries(st.integers(0, 10**7), st.booleans(), max_size=6))
def test_the_highest_whole_step_is_chosen_in_whatever_order_they_were_written(naming, are_whole):
    contents = {"train.log": b"step 99999999"}
    for step, is_whole_save in are_whole.items():
        path, data = naming.format(step=step), NAMINGS[naming][not is_whole_save]
        contents |= {f"{step_folder}/shard": b"x" for step_folder in path.rpartition("/")[:1] if step_folder}
        contents |= {} if data is None else {path: data}
    wanted = max((step for step, is_whole_save in are_whole.items() if is_whole_save), default=None)
    assert (chosen(contents) or (None, None))[1] == wanted
