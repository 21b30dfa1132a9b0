import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from training import arguments, hardware, sharding
from training.errors import RunFailed, UserError, within_memory

ROOT = Path(__file__).parents[2]


def test_overrides_take_the_fields_own_type():
    words = ["optimizer.lr=1e-3", "sample.prompt=Q: 1=2", "data.train=[a,b]", "data.eval=2024", "eval.batches=null"]
    config = arguments.parse(["tiny", *words])
    assert (config.optimizer.lr, config.optimizer.warmup, config.sample.prompt) == (0.001, 5, "Q: 1=2")
    assert (config.data.train, config.data.eval, config.eval.batches) == (("a", "b"), ("2024",), None)


def test_only_a_list_setting_reads_brackets_and_its_items_stay_text():
    words = ["sample.prompt=[INST] hi", "data.train=[2023,010,no]", "data.eval=[2024-13-01, gs://b/x]", "log.wandb=[a]"]
    config = arguments.parse(["tiny", *words])
    assert (config.sample.prompt, config.log.wandb) == ("[INST] hi", "[a]")
    assert (config.data.train, config.data.eval) == (("2023", "010", "no"), ("2024-13-01", "gs://b/x"))
    assert arguments.parse(["tiny", "data.eval=[]"]).data.eval == ()


def test_a_tilde_means_home_for_every_output(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = arguments.parse(["lora", "output_dir=~/out"])
    folders = (config.output_dir, config.checkpoint.dir, config.export.dir)
    assert folders == (f"{tmp_path}/out", f"{tmp_path}/out/checkpoints", f"{tmp_path}/out/model")
    assert arguments.parse(["lora", "export.dir=~/tuned"]).export.dir == f"{tmp_path}/tuned"


def test_checkpoints_go_to_the_bucket_itself_and_not_through_its_mount(monkeypatch):
    monkeypatch.setenv("LAUNCHER_CHECKPOINT_DIR", "/mnt/bucket/run")
    assert arguments.parse(["tiny"]).checkpoint.dir == "/mnt/bucket/run"
    monkeypatch.setenv("LAUNCHER_CHECKPOINT_URL", "gs://bucket/run")
    assert arguments.parse(["tiny"]).checkpoint.dir == "gs://bucket/run"


def test_null_unsets_a_path():
    config = arguments.parse(["finetune", "pretrained=null", "export.dir=null", "output_dir=null"])
    assert (config.pretrained, config.export.dir, config.output_dir) == ("", "", "outputs/finetune")


@pytest.mark.parametrize(
    "words",
    [
        "pretrained=gs://b/tuned export.dir=gs://b/tuned/",
        "pretrained=outputs/lora/model",
        "pretrained=link output_dir=. export.dir=other/../base",
        "data.tokenizer=base output_dir=base export.dir=.",
        "data.train=gs://b/shards export.dir=gs://b/shards",
        "data.eval=[a,base] output_dir=. export.dir=link",
    ],
)
def test_an_export_never_overwrites_an_input(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    Path("base").mkdir()
    Path("link").symlink_to("base")
    with pytest.raises(UserError, match=f"would overwrite {words.partition('=')[0]}"):
        arguments.parse(["lora", *words.split()])
    assert arguments.parse(["lora", *words.split(), "export.dir=gs://b/tuned-2"]).export.dir == "gs://b/tuned-2"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stpes=3", "Unknown setting stpes. Did you mean steps?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("steps=0", "steps: Input should be greater than 0"),
        ("optimizer.lr=nan", "optimizer.lr: Input should be a finite number"),
        ("model=big", "model is a section"),
        ("model.heads=3", "heads (3) must be a multiple of kv_heads (2)"),
        ("lora.rank=4", "set pretrained=NAME"),
        ("export.adapters=true", "needs adapters to export"),
        ("model.window=8", "window needs one of the families mistral"),
        ("model.rope_scaling.factor=2 model.rope_scaling.low_freq_factor=1", "give factor alone, or all of"),
        ("data.weights=[0]", "data.weights.0: Input should be greater than 0"),
        ("tiny --steps 3", "Expected key=value"),
        ("data.train=[a", "write a list as [a,b]"),
        ("output_dir=gs://b/x", "must be a local folder"),
        ("export.dir=s3://b/x", "Cannot use s3://b/x: a path must be local or start with gs://"),
        ("data.train=", "data.train: a path is empty"),
        ("data.eval=", "data.eval: a path is empty"),
        ("data.train=[a,'']", "data.train: a path is empty"),
        ("tinny", "one of: 125m, 1b"),
    ],
)
def test_a_bad_argument_is_named(words, message):
    with pytest.raises(UserError, match=re.escape(message)):
        arguments.parse(words.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model: {widht: 8}", "Did you mean model.width?"),
        (b"model: {width: 8}\nmodel: {layers: 1}", "model is set twice"),
        (b"steps: [", "line 1"),
        (b"", "must hold settings"),
        ("steps: 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        arguments.parse([str(tmp_path / "c.yaml")])


def test_a_file_from_windows_reads_the_same(tmp_path):
    (tmp_path / "tiny.yaml").write_text(
        (arguments.SHIPPED / "tiny.yaml").read_text().replace("\n", "\r\n\r\n"), "utf-8-sig"
    )
    assert arguments.parse([str(tmp_path / "tiny.yaml")]) == arguments.parse(["tiny"])


def test_the_command_exits_2_without_a_traceback():
    done = subprocess.run([sys.executable, "-m", "training", "stpes=3"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "error: Unknown setting stpes. Did you mean steps?\n")


@pytest.mark.parametrize("package", ["pydantic", "jax"])
def test_without_its_packages_the_command_names_the_extra(package, tmp_path):
    script = f"import runpy, sys; sys.modules['{package}'] = None; runpy.run_module('training', run_name='__main__')"
    command = [sys.executable, "-c", script, f"output_dir={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and package in line and line.endswith("pip install 'tpu-stacks[training]'")


def test_a_nested_trainer_waits_for_the_other_hosts_after_an_error(tmp_path):
    shutil.copytree(ROOT / "training", tmp_path / "tpu_stacks/training")
    script = (
        "import runpy, sys, types\n"
        "sys.modules['tpu_stacks.training.hosts'] = types.SimpleNamespace(leave=lambda patience: print('waited'))\n"
        "runpy.run_module('tpu_stacks.training', run_name='__main__')"
    )
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    done = subprocess.run([sys.executable, "-c", script, "stpes=3"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "waited\n")


def test_hosts_install_what_the_extra_pins():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["training"]
    lines = (ROOT / "training/requirements.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == extra
    assert set(extra) <= set((ROOT / "requirements.lock").read_text().splitlines())


def test_the_docs_list_every_setting():
    table = "".join(f"| `{name}` | `{default}` | {meaning} |\n" for name, default, meaning in arguments.reference())
    assert table in (ROOT / "docs/trainer-config.md").read_text(), f"Put this table in the page:\n{table}"


@pytest.mark.parametrize(
    ("words", "devices", "shape"),
    [
        ("1b", 16, (1, 16, 1)),
        ("1b mesh.tensor=4", 16, (1, 4, 4)),
        ("1b mesh.data=2", 16, (2, 8, 1)),
        ("1b mesh.fsdp=4", 16, (4, 4, 1)),
        ("1b", 6144, (3, 2048, 1)),
        ("tiny", 3, (3, 1, 1)),
    ],
)
def test_the_mesh_fits_itself_to_the_devices(words, devices, shape):
    assert sharding.mesh_shape(arguments.parse(words.split()), devices) == shape


def test_weights_are_split_within_a_slice_and_copied_between_slices():
    assert sharding.mesh_shape(arguments.parse(["1b"]), 32, slices=2) == (2, 16, 1)
    with pytest.raises(UserError, match="multiple of the 2 slices"):
        sharding.mesh_shape(arguments.parse(["1b", "mesh.fsdp=32"]), 32, slices=2)


@pytest.mark.parametrize("word", ["mesh.fsdp=3", "mesh.data=32", "mesh.tensor=8"])
def test_a_mesh_that_cannot_fit_is_refused(word):
    with pytest.raises(UserError, match=word.partition("=")[0]):
        sharding.mesh_shape(arguments.parse(["1b", word]), 16)


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "chosen", "tflops"),
    [
        ("tpu", "TPU v5 lite", None, ("bfloat16", "splash"), 197),
        ("tpu", "TPU v5", None, ("bfloat16", "splash"), 459),
        ("tpu", "TPU v3", None, ("bfloat16", "xla"), 61.5),
        ("gpu", "NVIDIA H100 80GB HBM3", "9.0", ("bfloat16", "cudnn"), 989),
        ("gpu", "Tesla T4", "7.5", ("float32", "xla"), None),
        ("cpu", "cpu", None, ("float32", "xla"), None),
    ],
)
def test_each_device_gets_its_fast_path(platform, kind, capability, chosen, tflops):
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability=capability)
    config = arguments.parse(["1b"])
    compute = hardware.choose_compute(config, device)
    assert (compute.dtype, compute.attention) == chosen
    assert hardware.peak_flops(config, device) == (tflops and tflops * 1e12)


@pytest.mark.parametrize(
    ("platform", "dtype", "given", "precision"),
    [
        ("gpu", "float32", None, "highest"),
        ("gpu", "float32", "tensorfloat32", "tensorfloat32"),
        ("gpu", "bfloat16", None, None),
        ("tpu", "float32", None, None),
    ],
)
def test_float32_on_a_gpu_is_not_tf32_unless_the_user_asks(platform, dtype, given, precision):
    jax.config.update("jax_default_matmul_precision", given)
    try:
        compute = arguments.parse([f"compute.dtype={dtype}"]).compute
        hardware.keep_float32_exact(compute, SimpleNamespace(platform=platform))
        assert jax.config.jax_default_matmul_precision == precision
    finally:
        jax.config.update("jax_default_matmul_precision", None)


@pytest.mark.parametrize(
    ("plugin", "given", "flags"),
    [
        (True, "--other", "--xla_gpu_deterministic_ops=true --other"),
        (True, "--xla_gpu_deterministic_ops=false", "--xla_gpu_deterministic_ops=false"),
        (False, "--other", "--other"),
    ],
)
def test_only_a_gpu_gets_deterministic_kernels_and_the_users_flags_stand(monkeypatch, plugin, given, flags):
    monkeypatch.setattr(hardware, "find_spec", lambda _: plugin)
    monkeypatch.setenv("XLA_FLAGS", given)
    hardware.make_gpu_deterministic()
    assert os.environ["XLA_FLAGS"] == flags


def test_a_kernel_that_cannot_run_is_refused():
    with pytest.raises(UserError, match="splash needs a TPU"):
        hardware.choose_compute(arguments.parse(["compute.attention=splash"]), SimpleNamespace(platform="cpu"))


@pytest.mark.parametrize(
    ("kind", "words", "block"),
    [("TPU v4", [], 512), ("TPU v6 lite", [], 2048), ("TPU v6 lite", ["compute.tpu_flags=false"], 512)],
)
def test_large_attention_blocks_come_only_with_the_flag_that_makes_room_for_them(kind, words, block):
    device = SimpleNamespace(platform="tpu", device_kind=kind)
    assert hardware.choose_compute(arguments.parse(["1b", *words]), device).splash_block == block


def test_libtpu_gets_its_generations_flags_and_the_users_own_stand(monkeypatch):
    from jax._src import hardware_utils

    def flags(generation):
        monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_enable_async_all_gather=false")
        monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (4, generation))
        hardware.set_libtpu_flags()
        return os.environ["LIBTPU_INIT_ARGS"]

    kinds = hardware_utils.TpuVersion
    assert flags(None) == flags(kinds.v3) == flags(kinds.v4) == "--xla_enable_async_all_gather=false"
    assert "vmem_limit_kib=98304" in flags(kinds.v6e) and flags(kinds.v6e).count("xla_enable_async_all_gather") == 1
    assert "collective_fusion" in flags(kinds.v5e) and "collective_fusion" not in flags(kinds.v5p)


def test_a_dotted_key_in_a_file_is_told_where_it_goes(tmp_path):
    (tmp_path / "a.yaml").write_text("optimizer.lr: 1e-3")
    with pytest.raises(UserError, match="`lr:`, indented under `optimizer:`"):
        arguments.parse([str(tmp_path / "a.yaml")])


def test_a_leading_zero_leaves_a_number_decimal(tmp_path):
    (file := tmp_path / "padded.yaml").write_text(f"{(arguments.SHIPPED / 'demo.yaml').read_text()}\nseed: 010\n")
    assert arguments.parse([str(file)]).seed == arguments.parse(["demo", "seed=010"]).seed == 10


@pytest.mark.parametrize("kind", [RuntimeError, ValueError])
def test_only_a_lack_of_memory_is_explained_as_one(kind):
    with pytest.raises(RunFailed, match=r"9GiB\.\n.* Lower compute\.microbatch"), within_memory():
        raise kind("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB.")
    with pytest.raises(kind), within_memory():
        raise kind("RESOURCE_EXHAUSTED: The bucket's rate limit was exceeded.")
