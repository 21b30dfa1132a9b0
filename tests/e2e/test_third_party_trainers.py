"""Other people's trainers, from their own packages and with no line written for us, report progress and resume.

The commands are those of docs/recipes.md. PyPI's torch is a CUDA build of several GB. To use a smaller one, give its
requirement line in TPU_STACKS_TORCH, or have a CPU wheel in a folder that PIP_FIND_LINKS names.
"""

import json
import os
import re
import time
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from launcher.host.layout import RunKeys
from tests.support.rig import Rig

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1800)]

ENDLESS = 100_000  # steps or epochs, so that a run cannot end before the test has preempted it

HUGGING_FACE = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=32, n_embd=32, n_layer=1, n_head=2))
rows = (torch.randint(64, (512, 1)) + torch.arange(32)) % 64
trainer = Trainer(model=model, args=args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
"""
LIGHTNING = """
import argparse
import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)

    def train_dataloader(self):
        x = torch.randn(3200, 16, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x.sum(1, keepdim=True).sin()), batch_size=16)

parser = argparse.ArgumentParser()
parser.add_argument("--root")
parser.add_argument("--nodes", type=int)
parser.add_argument("--epochs", type=int)
parser.add_argument("--ckpt_path")
args = parser.parse_args()
L.seed_everything(0)
trainer = L.Trainer(default_root_dir=args.root, num_nodes=args.nodes, strategy="ddp", max_epochs=args.epochs)
trainer.fit(Regression(), ckpt_path=args.ckpt_path)
"""
KERAS = """
import sys
import jax
import keras
import numpy as np

keras.distribution.initialize()
keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
keras.utils.set_random_seed(0)
x = np.random.default_rng(jax.process_index()).normal(size=(6400, 16)).astype("float32")
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(512, activation="relu"), keras.layers.Dense(1)])
model.compile(optimizer="adam", loss="mse")
backup = keras.callbacks.BackupAndRestore(backup_dir=sys.argv[1], double_checkpoint=True)
model.fit(x, np.sin(x.sum(1)), batch_size=32, epochs=int(sys.argv[2]), shuffle=False, callbacks=[backup])
"""
MAXTEXT = "maxtext==0.2.7"
TINY_LLAMA = (
    "dataset_type=synthetic enable_tensorboard=false attention=dot_product decoder_block=llama2 base_emb_dim=64 "
    "base_num_query_heads=2 base_num_kv_heads=2 head_dim=32 base_mlp_dim=128 base_num_decoder_layers=1 vocab_size=256 "
    "max_target_length=128 per_device_batch_size=8 dtype=float32 remat_policy=none scan_layers=false log_config=false "
    "enable_goodput_recording=false monitor_goodput=false jax_cache_dir="
)


def torch_project(rig, script, *packages):
    """Returns the option for the Python that the chosen torch needs, if it needs one."""
    folders = os.environ.get("PIP_FIND_LINKS", "").split()
    wheels = (f"torch @ {wheel.resolve().as_uri()}" for each in folders for wheel in Path(each).glob("torch-*+cpu-*"))
    torch = os.environ.get("TPU_STACKS_TORCH") or next(wheels, "torch")
    project(rig, script, torch, *packages)
    return [f"--python=3.{minor}" for minor in re.findall(r"-cp3(\d+)-cp", torch)]


def project(rig, script, *packages):
    (rig.root / "requirements.txt").write_text("\n".join(packages) + "\n")
    (rig.root / "train.py").write_text(script)


def hugging_face(rig, steps=ENDLESS):
    options = torch_project(rig, HUGGING_FACE, "transformers", "accelerate")
    line = (
        'torchrun --nproc-per-node 1 train.py --output_dir "$LAUNCHER_CHECKPOINT_DIR" --use_cpu --ddp_backend gloo '
        f"--max_steps {steps} --logging_steps 10 --save_steps 50 --save_total_limit 3"
    )
    return [*options, "--resume-arg=--resume_from_checkpoint {path}", "--", line]


def lightning(rig, epochs=ENDLESS):
    options = torch_project(rig, LIGHTNING, "lightning")
    line = f'torchrun --nproc-per-node 1 train.py --root "$LAUNCHER_CHECKPOINT_DIR" --nodes $NNODES --epochs {epochs}'
    return [*options, "--resume-arg=--ckpt_path {path}", "--", line]


def keras(rig, epochs=ENDLESS):
    """Every process writes the backup, and two cannot share its file, so the other hosts work on a copy of host 0's."""
    project(rig, KERAS, "keras", "jax", "scipy")
    line = f"""
        export KERAS_DISTRIBUTION_JOB_ADDRESSES=$LAUNCHER_COORDINATOR
        export KERAS_DISTRIBUTION_NUM_PROCESSES=$NNODES KERAS_DISTRIBUTION_PROCESS_ID=$NODE_RANK
        dir=$LAUNCHER_CHECKPOINT_DIR
        if [ $NODE_RANK != 0 ]; then dir=$(mktemp -d); cp -r "$LAUNCHER_CHECKPOINT_DIR/." "$dir"; fi
        python train.py "$dir/backup" {epochs}"""
    return ["--env=KERAS_BACKEND=jax", "--", line]


def maxtext(rig, steps=ENDLESS):
    """MaxText has no extra for CPUs, and no dependencies without an extra, so this takes most of those for TPUs."""
    rig.run("uv", "pip", "install", "--no-deps", "--target", rig.folder / "maxtext", MAXTEXT)
    (package,) = metadata.distributions(path=[str(rig.folder / "maxtext")])
    needed = [each for each in map(Requirement, package.requires) if each.marker.evaluate({"extra": "tpu"})]
    unused = r"libtpu|nvidia-.*|pynvml|pytype|pylint|pre-commit"
    packages = [f"{each.name}{each.specifier}" for each in needed if not re.fullmatch(unused, each.name)]
    project(rig, "", MAXTEXT, "jax==0.12.1", *packages)  # Flax does not import beside JAX 0.12.2
    line = (
        "JAX_COORDINATOR_ADDRESS=$MASTER_ADDR JAX_PROCESS_COUNT=$NNODES JOB_COMPLETION_INDEX=$NODE_RANK "
        "JOB_INDEX=0 PROCESSES_IN_JOB=$NNODES python -m maxtext.trainers.pre_train.train hardware=cpu "
        f'run_name=tiny base_output_directory="$LAUNCHER_CHECKPOINT_DIR" steps={steps} checkpoint_period=20 '
        + TINY_LLAMA
    )
    return ["--env=DECOUPLE_GCLOUD=TRUE", "--", line]


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made:
        yield made


def reporting_host(rig, attempt, beyond=0):
    """Its row in `health`, once that attempt is beyond the step."""
    while True:
        health = rig.json("health", "run")
        assert not health["finished"], rig.tpus("logs", "run", "--host", "all", "--lines", "60").stdout
        for host in health["hosts"] if health["attempt"] == attempt else ():
            if (host["step"] or 0) > beyond:
                return host
        time.sleep(1)


def first_step(rig, attempt, host):
    status = rig.bucket / RunKeys("run").status(attempt, host["host"])
    while not (status.exists() and (progress := json.loads(status.read_text()).get("progress"))):
        time.sleep(0.2)
    return progress["first_step"]


def survives_a_preemption(rig, words, saves_every):
    rig.tpus("train", "-s", "local", "--up", "--detach", "--name", "run", *words, timeout=1200)
    try:
        before = reporting_host(rig, 1, beyond=3 * saves_every)
        assert float(before["loss"]) > 0 and len(rig.json("health", "run")["hosts"]) == 2
        while not (saved := rig.json("checkpoints", "list", "run")):
            time.sleep(0.2)
        rig.tpus("preempt", "-s", "local")

        after = reporting_host(rig, 2)
        assert first_step(rig, 2, after) > (saved[-1]["step"] or saves_every)
        assert float(after["loss"]) > 0
        return after
    finally:
        rig.tpus("kill", "run", check=False)


def test_hugging_face(rig):
    assert survives_a_preemption(rig, hugging_face(rig), saves_every=50)["total_steps"] == ENDLESS


def test_lightning(rig):
    survives_a_preemption(rig, lightning(rig), saves_every=100)


def test_keras(rig):
    assert survives_a_preemption(rig, keras(rig), saves_every=200)["total_steps"] == 200 * ENDLESS


def test_maxtext(rig):
    survives_a_preemption(rig, maxtext(rig), saves_every=20)
