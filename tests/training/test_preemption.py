"""Real processes, one for each host, that are stopped in every way a pod is."""

import re
import shutil
import signal

import pytest

from tests.training.helpers import chat, records

pytestmark = [pytest.mark.e2e, pytest.mark.extended]
MIXTURE = ("steps=30", "context=48", "data.train=[python-docs,chats.jsonl]", "data.weights=[1,2]", "eval.every=4")
RUN = (*MIXTURE, "checkpoint.every=10", "checkpoint.keep=2")


@pytest.fixture(scope="module")
def new_pod(new_pod):
    """Its runs mix text with chats, two of which fill a row."""

    def with_chats(folder, **env):
        (folder / "chats.jsonl").write_text("".join(chat(str(n), str(n + 1)) for n in range(90)))
        return new_pod(folder, **env)

    return with_chats


@pytest.fixture(scope="module")
def unbroken(new_pod, tmp_path_factory):
    """It saves by the clock, which only host 0 takes to be due, so it also shows that one process decides for all."""
    folder = tmp_path_factory.mktemp("unbroken")
    pod = new_pod(folder, LAUNCHER_CACHE_DIR=str(folder / "cache"), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    pod.attempt = pod.run(*MIXTURE, faults={0: "hasty-clock"})
    assert pod.attempt.codes == [0, 0], pod.attempt.logs
    return pod


def test_progress_comes_from_one_process_in_the_launchers_form(unbroken):
    first, second = ([line for line in log.splitlines() if line.startswith("step ")] for log in unbroken.attempt.logs)
    assert not second and len(first) == 30
    assert all(re.fullmatch(r"step \d+/30 \| loss \d+\.\d{4} \| \d+ tok/s( \| \w+ \S+)*", line) for line in first)
    assert unbroken.losses()[-1][1] < unbroken.losses()[0][1] - 1


def test_the_interval_comes_from_the_first_saves_cost(unbroken):
    paused, interval = re.search(r"saving step 1: .* for (\S+) s; next in (\d+) s", unbroken.attempt.logs[0]).groups()
    assert int(interval) ** 2 / (2 * 4 * 3600) == pytest.approx(float(paused), rel=0.1, abs=0.01)
    assert (unbroken.checkpoints / "1/commit_success.txt").exists()


def test_several_cpu_processes_leave_the_compilation_cache_alone(unbroken):
    assert not (unbroken.folder / "cache").exists()


def test_three_preemptions_end_with_the_unbroken_runs_parameters(unbroken, new_pod, tmp_path):
    pod = new_pod(tmp_path)

    noticed = pod.run(*RUN, faults={1: "notice:3"})
    assert noticed.codes == [143, 143], noticed.logs
    assert [path.name for path in pod.checkpoints.iterdir()] == ["4"]  # the step that was running
    assert "eval at step 4" not in noticed.logs[0]

    killed = pod.run(*RUN, faults={1: "kill:9"})
    assert killed.codes[1] == -signal.SIGKILL and "resumed from step 4" in killed.logs[0]

    torn = pod.run(*RUN, faults={0: "kill-in-save:20"})
    assert torn.codes[0] == -signal.SIGKILL
    assert sorted(path.name for path in pod.checkpoints.iterdir()) == ["10", "20.orbax-checkpoint-tmp", "4"]
    assert not (tmp_path / "host-0/result.json").exists()

    shutil.rmtree(tmp_path / "host-0")  # the disks are lost, and the other host becomes process 0
    last = pod.run(*RUN, faults=dict.fromkeys((0, 1), "reverse-ranks"))
    assert last.codes == [0, 0], last.logs
    assert "resumed from step 10" in last.logs[1] and "saving step 20" in last.logs[1]
    assert "step " not in last.logs[0]
    assert pod.result() == unbroken.result()
    assert pod.losses() == unbroken.losses()
    ours, theirs = (
        [record.get("eval_loss/chats.jsonl") for record in records(p.folder / "host-0")] for p in (pod, unbroken)
    )
    assert ours == theirs and ours[3]  # the evaluation that the notice put off was made up
    assert [step for step, _ in pod.losses()] == list(range(1, 31))
    assert not (tmp_path / "host-1/metrics.jsonl").exists()


def test_a_run_moves_from_four_hosts_to_two_and_back_with_the_same_samples(unbroken, new_pod, tmp_path):
    pod = new_pod(tmp_path)
    assert pod.run(*RUN, hosts=4, faults={2: "notice:6"}).codes == [143] * 4
    assert pod.run(*RUN, hosts=2, faults={0: "notice:17"}).codes == [143] * 2
    last = pod.run(*RUN, hosts=4)
    assert last.codes == [0] * 4 and "resumed from step 18" in last.logs[0]
    # Other rows would move a step's loss by about 0.1. Adding in another order moves it far less.
    assert dict(pod.losses()) == pytest.approx(dict(unbroken.losses()), abs=1e-4)


def test_hosts_that_each_have_their_own_checkpoint_folder_are_refused(new_pod, tmp_path):
    refused = new_pod(tmp_path, LAUNCHER_CHECKPOINT_DIR="").run(*RUN)  # so each uses its own output folder
    assert refused.codes == [2, 2] and all("checkpoints is not shared" in log for log in refused.logs)
    assert not list(tmp_path.glob("host-*/checkpoints/*"))


def test_an_exception_exits_1(new_pod, tmp_path):
    crashed = new_pod(tmp_path).run(*RUN, hosts=1, faults={0: "raise:2"})
    assert crashed.codes == [1] and "ZeroDivisionError" in crashed.logs[0]
