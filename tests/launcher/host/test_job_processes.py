import subprocess
import sys
import time

import pytest

from launcher.host import processes
from launcher.host.job_processes import JobProcesses

JOB = """
import os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
print(flush=True)
sys.stdin.readline()
file = open(sys.argv[1], "wb")
signal.pause()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which files are open")
@pytest.mark.parametrize(("end", "code"), [(JobProcesses.terminate, 0), (JobProcesses.kill, -9)])
def test_a_job_opens_no_file_between_the_look_at_its_files_and_the_signal(tmp_path, monkeypatch, end, code):
    (weights := tmp_path / "weights").write_text("whole")
    with subprocess.Popen(
        [sys.executable, "-c", JOB, weights], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as job:

        def slow_look(_):
            job.stdin.close()
            time.sleep(0.3)
            return {}

        job.stdout.readline()
        monkeypatch.setattr(processes, "open_for_writing", slow_look)
        monkeypatch.setattr(processes, "descendants", lambda _: [processes.Process(job.pid)])  # spare pytest's others
        end(JobProcesses(job.pid))
    assert (job.returncode, weights.read_text()) == (code, "whole")
