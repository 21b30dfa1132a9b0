"""`train` and the commands around it, on real local hosts."""

import json
import os
import signal

import psutil
import pytest

from tests.support.jobs import TOTAL, Counter, finish
from tests.support.projects import wheel
from tests.support.rig import Rig, wait_for

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("train")) as made:
        (made.root / "pyproject.toml").write_text("[tool.tpu-stacks]\njax = false\n")
        made.configure("local", hourlyRate=12)
        made.up()
        yield made


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_arguments_and_variables_arrive_byte_for_byte(rig):
    words = ["two words", "it's", "$(touch pwned)", '{"a": "b"}', "new\nline", "", "*", os.fsdecode(b"\xff")]
    code = "import os, sys; print(ascii([sys.argv[1:], os.environ['V']])); print('EPOCH 1 FAILED')"
    done = rig.tpus("train", "--host", "1", "--env", f"V={' '.join(words)}", "--", "python", "-c", code, *words)
    assert done.stdout.splitlines()[0] == ascii([words, " ".join(words)])


def test_the_first_failure_stops_the_rest_and_is_shown_with_its_driver_log(rig):
    line = """echo COMPLETE; mkdir -p logs; if [ $LAUNCHER_HOST_INDEX = 1 ]; then
        until [ -s "$PIDS" ]; do sleep 0.05; done; echo 'HBM is on fire' > logs/driver; echo last words; exit 7; fi
        trap '' TERM; setsid sleep 600 & echo $$ $! > "$PIDS"; sleep 600"""
    pids, logs = rig.folder / "pids", rig.folder / "logs"
    line = line.replace("logs", f"'{logs}'")
    done = rig.tpus("train", "--env", f"PIDS={pids}", "--env", f"TPU_LOG_DIR={logs}", "--", line, check=False)
    assert done.returncode == 7
    assert all(text in done.stderr for text in ("host 1 failed first", "| last words", "| HBM is on fire"))
    assert not any(is_alive(int(pid)) for pid in pids.read_text().split())
    assert rig.tpus("wait", check=False).returncode == 7


def test_an_error_that_the_log_has_just_shown_is_not_quoted_again(rig):
    line = "[ $LAUNCHER_HOST_INDEX != 0 ] || { echo Bad$((1 + 1))Error; exit 3; }"
    code, output = finish(rig.popen("tpus", "train", "--", line))
    assert (code, output.count("Bad2Error")) == (3, 1)


def test_hosts_stop_each_other_with_no_launcher_alive(rig):
    job = Counter(rig, "unwatched")
    rig.tpus(*job.train("--detach"))
    first, second = job.waits(1)
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: not is_alive(second))
    assert rig.tpus("wait", check=False).returncode == 137


@pytest.mark.parametrize("words", [("--host", "9"), ("--host", "x"), ("--up", "--host", "2")])
def test_a_host_that_the_stack_lacks_is_refused(rig, words):
    refused = rig.tpus("train", "-s", "local", *words, "--", "true", check=False)
    assert (refused.returncode, "from 0 to 1," in refused.stderr) == (2, True)


def test_a_missing_program_is_named(rig):
    done = rig.tpus("train", "--", "pyhton", "x.py", check=False)
    assert (done.returncode, "cannot run pyhton" in done.stderr) == (127, True)


def test_a_host_that_refuses_keeps_the_job_from_starting_anywhere(rig):
    blocked = next(rig.home.glob("hosts/*/1/home/.tpu-stacks/runs")) / "refused"
    blocked.write_text("not a folder")
    done = rig.tpus("train", "--name", "refused", "--", "touch", rig.folder / "started", check=False)
    assert (done.returncode, "failed on 1 of 2 hosts\n  host 1:" in done.stderr) == (1, True)
    rig.tpus("train", "--", "true")
    assert not (rig.folder / "started").exists()


def test_ctrl_c_detaches_and_the_run_can_be_seen_refused_over_and_killed(rig):
    job = Counter(rig, "long")
    train = rig.popen("tpus", *job.train())
    pids = job.waits(1)
    train.send_signal(signal.SIGINT)
    code, output = finish(train)
    assert (code, "tpus watch long" in output, "$12.00 per hour" in output) == (130, True, True)

    busy = rig.tpus("train", "--", "true", check=False)
    assert (busy.returncode, "busy with run long" in busy.stderr) == (1, True)
    assert "from 0 to 1," in rig.tpus("watch", "--host", "9", check=False).stderr
    assert rig.tpus("wait", "--timeout", "0.1", check=False).returncode == 124
    run = wait_for(lambda: (found := rig.json("status")["run"])["step"] == 7 and found)
    assert (run["name"], run["state"], run["last_watched"] is not None) == ("long", "running", True)
    assert rig.tpus("logs", "-n", "1").stdout == "step 7/20 | loss 0.1429 | attempt 1\n"  # host 1's, which reports
    assert "SIGTERM on all 2 hosts" in rig.tpus("kill", "--dry-run").stdout
    assert all(map(is_alive, pids))

    rig.tpus("kill")
    assert not any(map(is_alive, pids))
    assert rig.json("wait", check=False)["state"] == "cancelled"

    taken = rig.tpus(*job.train(), check=False)
    assert (taken.returncode, "--resume long" in taken.stderr) == (2, True)
    job.gate.touch()
    (rig.root / "counter.py").write_text("raise SystemExit('the working tree has moved on')")
    rig.tpus("train", "--resume", "long")
    total, seen = job.outputs()
    assert (total, [each["from"] for each in seen]) == (TOTAL, [0, 7])


def test_a_crash_is_restarted_only_as_often_as_allowed(rig):
    done = rig.json("train", "--max-restarts", "1", "--", "exit $((LAUNCHER_ATTEMPT + 2))", check=False)
    assert (done["state"], done["attempts"], done["exit_code"]) == ("failed", 2, 4)


def test_a_stall_saves_every_hosts_stacks_and_restarts(rig):
    code = "import os, time\ndef stuck_in_a_save(): time.sleep(600)\nprint('up')\n"
    code += "os.environ['LAUNCHER_ATTEMPT'] == '1' and stuck_in_a_save()"
    done = rig.json("train", "--name", "stall", "--stall-timeout", "4", "--", "python", "-c", code)
    assert done["attempts"] == 2
    for host in (0, 1):
        assert "stuck_in_a_save" in (rig.bucket / f"runs/stall/attempts/1/evidence/host-{host}/stacks.txt").read_text()


def test_a_secret_reaches_the_job_and_nothing_else(rig):
    missing = rig.tpus("train", "--name", "secretive", "--secret", "TOKEN", "--", "true", check=False)
    assert (missing.returncode, "tpus secrets set TOKEN" in missing.stderr) == (1, True)
    value = "s3cr3t value $HOME 'q'"
    rig.tpus("secrets", "set", "TOKEN", "-s", "local", input=value + "\n")
    line = 'echo "is $TOKEN"; echo "$TOKEN" | rev; cat /proc/[0-9]*/cmdline 2>&- | grep -c "s3cr3[t] value" || true'
    done = rig.tpus("train", "--name", "secretive", "--secret", "TOKEN", "--", line)
    assert done.stdout.splitlines() == ["is ***", value[::-1], "0"]
    kept = [*rig.bucket.rglob("*"), *rig.state.rglob("*"), *rig.home.glob("hosts/*/*/home/.tpu-stacks/runs/**/*")]
    assert [path for path in kept if path.is_file() and b"s3cr3t" in path.read_bytes()] == []


def test_collect_takes_outputs_and_new_files_and_keeps_hosts_apart(rig, tmp_path):
    line = 'cd "$LAUNCHER_OUTPUT_DIR"; echo a > same.json; echo $LAUNCHER_HOST_INDEX > own.json; cd -; '
    rig.tpus("train", "--", line + "mkdir -p 'a b'; echo w > 'a b/work.json'; echo x > other.txt; echo k > .env")
    rig.tpus("collect", "*.json", "--into", tmp_path / "out")
    found = {str(path.relative_to(tmp_path / "out")): path.read_text() for path in tmp_path.rglob("*.json")}
    assert found == {"same.json": "a\n", "host-0/own.json": "0\n", "host-1/own.json": "1\n", "a b/work.json": "w\n"}
    typo = rig.tpus("collect", "*.jsn", check=False)
    assert (typo.returncode, "other.txt" in typo.stderr, ".env" in typo.stderr) == (1, True, False)
    assert rig.tpus("collect", "../*", check=False).returncode == 2


def test_packages_are_installed_once_and_a_runs_own_can_be_restored(rig, tmp_path):
    project, index = tmp_path / "code", tmp_path / "index"
    wheel(index, 1)
    project.mkdir()
    (project / "requirements.txt").write_text(f"--no-index\r\n--find-links {index}\r\n\r\nTiny\r\n", "utf-8-sig")
    version = ["--sync", project, "--", "python", "-c", "import tiny; print(tiny.VERSION)"]
    assert rig.json("setup", "--sync", project)["changed"] == [0, 1]
    assert rig.json("setup", "--sync", project)["changed"] == []
    assert rig.tpus("train", "--name", "pinned", *version).stdout == "1\n"
    wheel(index, 2)
    assert rig.tpus("train", "--pip", "tiny>1", *version).stdout == "2\n"
    assert rig.json("setup", "--from-run", "pinned")["packages"] == {"tiny": "1"}
    bad = rig.tpus("train", "--pip", "tiny>5", *version, check=False)
    assert (bad.returncode, "tiny>5" in bad.stderr, "Traceback" in bad.stderr) == (1, True, False)

    (project / "requirements.txt").unlink()
    settings = '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny"]\n'
    settings += f'[tool.uv]\nno-index = true\nfind-links = ["{index}"]'
    (project / "pyproject.toml").write_text(settings)
    rig.run("uv", "lock", "-q", cwd=project)
    wheel(index, 3)
    assert rig.tpus("train", *version).stdout == "2\n"

    wheel(project / "vendor", 4)
    (project / "uv.lock").unlink()
    (project / "pyproject.toml").unlink()
    assert rig.tpus("train", "--pip", "./vendor/tiny-4-py3-none-any.whl", *version).stdout == "4\n"


def test_a_dry_run_changes_nothing(rig):
    before = sorted(rig.bucket.rglob("*"))
    done = rig.tpus("train", "--dry-run", "--down", "--max-cost", "5", "--", "python", "a b.py")
    assert all(text in done.stdout for text in ("python 'a b.py'", "$5.00", "destroy local"))
    assert sorted(rig.bucket.rglob("*")) == before


def test_a_long_log_is_whole_in_the_bucket_after_the_hosts_are_gone(rig):
    followed = rig.tpus("train", "--name", "chatty", "--", "seq 1200000").stdout
    rig.destroy()
    assert rig.tpus("logs", "chatty").stdout == followed == "".join(f"{n}\n" for n in range(1, 1200001))
    assert rig.tpus("logs", "-n", "700000").stdout.partition("\n")[0] == "500001"
    assert sorted(rig.tpus("logs", "--host", "all", "-n", "1").stdout.splitlines()) == [
        "[host 0] 1200000",
        "[host 1] 1200000",
    ]
    assert json.loads(rig.tpus("status", "-s", "local", "--json").stdout)["state"] == "down"
