"""Getting a host ready for an attempt: its packages, secrets, checkpoint folder, code and earlier files."""

from __future__ import annotations

import os
import threading
from functools import partial

from . import code, packages, scan
from .errors import HostError
from .files import remove_tree, write_json
from .housekeeping import recycle_old_run
from .job import Job


def prepare(job: Job) -> None:
    """Do all that can fail before the job starts."""
    failures: list[Exception] = []

    def open_checkpoints() -> None:
        try:
            # Making the folder through a mount takes a dozen requests, so host 0 does it for all. A --setup line may
            # need the folder before host 0 has got that far.
            job.open_checkpoints(create=job.index == 0 or bool(job.spec.get("setup")))
        except (HostError, OSError) as error:
            failures.append(error)

    mounting = threading.Thread(target=open_checkpoints)  # installing gcsfuse takes about as long as the packages
    mounting.start()
    try:
        job.fetch_secrets()
        if apt := job.spec["packages"].get("apt"):
            from .provision import install_apt

            install_apt(apt)
        packages.install(job.bucket, job.paths, job.spec["lock"], job.secrets)
        write_json(job.paths.resolved / job.spec["packages"]["key"], job.spec["lock"])
    finally:
        mounting.join()
    if failures:
        raise failures[0]
    _make_folders(job)
    if job.index == 0 and "resume" in job.launch:
        job.backups.update()  # before the job can overwrite what it resumes from


def _make_folders(job: Job) -> None:
    """Fresh code, built and set up, under what the attempt before had written."""
    earlier = job.work.with_name("earlier")
    for folder in (earlier, job.folder):
        remove_tree(folder)
    job.folder.mkdir(parents=True)
    for folder in (job.work, job.outputs):
        if os.path.lexists(folder):
            earlier.mkdir(exist_ok=True)
            folder.rename(earlier / folder.name)
    # From the second attempt on, the run's own housekeeping may be removing the leftovers.
    recycle = partial(recycle_old_run, job.paths, job.run) if job.attempt == 1 else code.no_old_run
    write_json(job.paths.unpacked(job.run), code.unpack(job.bucket, job.paths, job.spec["bundle"], job.work, recycle))
    packages.install_local(job.paths.envs / job.spec["lock"], job.work, job.site, job.secrets)
    if job.spec.get("data"):
        from .data import link

        link(job.spec["data"], job.work)
    job.outputs.mkdir()
    if job.spec.get("setup"):
        from .provision import run_setup

        run_setup(job)
    if job.spec.get("setup") or job.site.exists():  # every attempt builds these anew, so they are not saved
        scan.date_as_synced(job.work)
    write_json(job.synced_list, scan.synced_names(job.work))
    if job.attempt > 1:
        from .restore import restore

        if left_out := restore(job, earlier):
            hosts = ", ".join(map(str, left_out))
            job.remarks.append(f"This host lacks the room for copies of what these hosts wrote: {hosts}.")
    remove_tree(earlier)
