"""Shell lines' exit statuses, where --resume-arg goes, and what counts as a stall."""

import subprocess

import pytest

from launcher.common.errors import UsageError
from launcher.host import provision, shell, stalls
from launcher.host.errors import HostError
from launcher.options.command import check_command

MINUTE, HOUR = 60, 3600


@pytest.mark.parametrize(
    ("line", "code", "output"),
    [
        ("(echo a; exit 3) 2>&1 | tee /dev/null", 3, "a\n"),
        ("(exit 3) | cat && echo next", 3, ""),
        ("yes | head -1", 0, "y\n"),
        ("yes | head -1 && echo next # a comment", 0, "y\nnext\n"),
        ("seq 9999999 | grep -q 1 && (exit 3) | cat", 3, ""),
        ("yes | head -1; exit 4", 4, "y\n"),
        ("false | cat || true", 0, ""),
        ("echo gpu | head -1; (exit 3) | tee /dev/null && echo exported", 3, "gpu\n"),
        ("if echo fine | grep -q nan; then exit 1; fi", 0, ""),
        ("false || yes 2>&1 |& head -n 1 | tr y z && echo next", 0, "z\nnext\n"),
        ("x=$(yes | head -1) && for n in 1; do yes $x | head -1; done && echo 'yes | head'", 0, "y\nyes | head\n"),
        ("sh -c 'exit 3' | head -1", 3, ""),
        ("cat <<END\nyes | head -1\nEND", 0, "yes | head -1\n"),
        (
            "for n in 1 2; do echo $n; done | head -5; (echo a) | head -1; echo $(echo b) c | head -1",
            0,
            "1\n2\na\nb c\n",
        ),
    ],
)
def test_a_pipeline_fails_with_its_job_and_not_with_a_reader_that_leaves(line, code, output):
    done = subprocess.run(shell.argv([line]), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, output)


@pytest.mark.parametrize(
    ("words", "resumed", "fresh"),
    [
        (["python", "t.py"], ["python", "t.py", "--from", "a b"], None),
        (["python", "{resume}", "t.py"], ["python", "--from", "a b", "t.py"], ["python", "t.py"]),
        (["cd x && A=1 python t.py 2>&1\n"], ["cd x && A=1 python t.py 2>&1 --from 'a b'"], None),
        (["python t.py --name 'a|b'"], ["python t.py --name 'a|b' --from 'a b'"], None),
        (["python t.py {resume} | tee log"], ["python t.py --from 'a b' | tee log"], ["python t.py  | tee log"]),
        (["bash", "-c", "t {resume}"], ["bash", "-c", "t --from 'a b'"], ["bash", "-c", "t "]),
    ],
)
def test_the_resume_argument_goes_to_the_trainer(words, resumed, fresh):
    check_command(words, "--from {path}")
    assert (shell.with_resume(words, ["--from", "a b"]), shell.with_resume(words, [])) == (resumed, fresh or words)


@pytest.mark.parametrize(
    "words",
    [
        ["python t.py 2>&1 | tee log"],
        ["python t.py && python eval.py"],
        ["python t.py\npython eval.py"],
        ["python t.py # try"],
        ["(python t.py)"],
        ["bash", "-lc", "python t.py"],
    ],
)
def test_a_command_where_its_place_is_unclear_is_refused(words):
    check_command(words, None)
    with pytest.raises(UsageError, match=r"Write \{resume\} where it belongs"):
        check_command(words, "--resume")


def test_a_place_with_nothing_to_put_there_and_an_open_quote_are_refused():
    with pytest.raises(UsageError, match="quotes"):
        check_command(["true"], "'--step={step}")
    with pytest.raises(UsageError, match="Add --resume-arg"):
        check_command(["python t.py {resume}"], None)


@pytest.mark.parametrize("line", ["nohup python t.py &", "python t.py > log 2>&1 &\n", "nohup ./t &> log & echo $!"])
def test_a_line_that_leaves_its_job_in_the_background_is_refused(line):
    with pytest.raises(UsageError, match="in the background"):
        check_command([line], None)
    for fine in ("tensorboard & python t.py", "a & b & wait", "python t.py --name 'r&'", "python t.py 2>&1"):
        check_command([fine], None)


def host(quiet, idle=None, gap=None):
    progress = None if gap is None else {"longest_gap": gap}
    return {"active_at": -quiet, "busy_at": -(quiet if idle is None else idle), "progress": progress}


@pytest.mark.parametrize(
    ("hosts", "timeout", "stalled"),
    [
        ([host(31 * MINUTE)], None, True),
        ([host(29 * MINUTE)], None, False),
        ([host(31 * MINUTE, gap=0)], None, True),
        ([host(9 * HOUR), host(9 * HOUR, idle=0)], None, False),
        ([host(9 * HOUR), host(MINUTE, gap=1)], None, False),
        ([host(HOUR, idle=0, gap=1)], None, False),
        ([host(2.1 * HOUR, idle=0), host(2.1 * HOUR, gap=1)], None, True),
        ([host(3 * HOUR, gap=10 * MINUTE)], None, False),
        ([host(61, idle=0)], 60, True),
        ([host(99 * HOUR)], 0, False),
    ],
)
def test_what_is_a_stall(hosts, timeout, stalled):
    assert (stalls.time_left(hosts, timeout, now=0)[0] <= 0) == stalled


@pytest.mark.parametrize(
    ("line", "is_progress"),
    [
        ("W0101 12:00:{n:02}.123456 77 barrier.cc:9] still waiting for 3 tasks", False),
        ("2027-01-01 12:{n:02}:00,5 INFO no batch for {n}0.5 s", False),
        ("Connection refused; retry {n}", False),
        (" 45%|####| 450/1000 [{n:02}:11<02:40, 3.{n}0it/s]", False),
        ("tokenized {n}/100 shards", True),
        ("decoded {n}/5000, word error rate 0.2", True),
        ("12:00:{n:02} wrote part-{n}.bin", True),
    ],
)
def test_a_line_that_repeats_is_no_progress(line, is_progress):
    output = stalls.Output()
    assert [output.is_new(f"{line.format(n=n)}\n".encode()) for n in (1, 2, 3)] == [True, is_progress, is_progress]


def test_only_missing_system_packages_are_installed_and_local_hosts_install_none(tmp_path, monkeypatch):
    programs = {"dpkg-query": 'for last; do :; done; [ "$last" = git ] && echo installed 2.39'}
    programs["sudo"] = f"shift 5; echo \"$@\" > '{tmp_path}/asked'"
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LAUNCHER_LOCAL", "1")
    with pytest.raises(HostError, match=r"Run: sudo apt install ffmpeg$"):
        provision.install_apt(["git", "ffmpeg"])
    assert not (tmp_path / "asked").exists()
    monkeypatch.setenv("LAUNCHER_LOCAL", "")
    provision.install_apt(["git=2.39", "ffmpeg", "git=3"])
    assert (tmp_path / "asked").read_text() == "ffmpeg git=3\n"
