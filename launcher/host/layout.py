"""Every key in the bucket, and every path on a host."""

from __future__ import annotations

from pathlib import Path

FORMAT = 1  # of every stored record
LOG_PART = 4 << 20  # a log is stored in parts of this many bytes, since objects cannot be appended to
BUNDLE_MTIME = 1577836800  # of every synced file, which tells it from what a job wrote
HOST_FOLDER = ".tpu-stacks"  # in a host's home
HIDDEN_FOLDER = ".tpu-stacks"  # in a project: our files, where its build does not see them. Jobs import from it.
BOOT_SETTINGS = "tpu-stacks-boot"  # the metadata entry that every machine of ours has
CACHE_KEY = "cache"  # the folder that jobs share, as for compiled programs


def import_roots(code: Path, site: Path) -> list[Path]:
    """A command's PYTHONPATH: the synced code, the packages built from it, and last the built-in trainer."""
    return [code, code / "src", site, code / HIDDEN_FOLDER]


def bundle_key(digest: str) -> str:
    return f"bundles/{digest}"


def data_key(digest: str) -> str:
    """A dataset's folder. Beside it, with .json added, is the marker that shows it to be whole."""
    return f"data/{digest}"


def packages_key(digest: str) -> str:
    return f"packages/{digest}.json"


def agent_key(version: str) -> str:
    return f"agents/{version}"


def scratch_key(lease: str) -> str:
    """Where commands that are no part of a run may keep checkpoints."""
    return f"scratch/{lease}/checkpoints"


class StackKeys:
    def __init__(self, owner: str) -> None:
        self.cluster = f"stacks/{owner}/cluster.json"  # a copy of the stack's output, while it is up
        self.claims = f"stacks/{owner}/claims/"  # numbered; the last one names the stack's current run
        self.down = f"stacks/{owner}/down.json"  # the entries to which a run with --down has left the teardown


class LeaseKeys:
    def __init__(self, lease: str) -> None:
        self.root = f"leases/{lease}/"
        self.uptimes = self.root + "lives/"  # a record for each boot of a slice's first two hosts, rewritten while up
        self.release = self.root + "release.json"
        self.winner = self.root + "winner.json"  # of the latest race for machines
        self.host_keys = self.root + "host-keys/"  # of an existing machine that publishes none

    def order(self, cause: str) -> str:
        """`cause` is budget or idle."""
        return f"{self.root}orders/{cause}.json"


class RunKeys:
    SUMMARIES = "summaries/"  # one object per run, so that listing runs does not walk their checkpoints

    def __init__(self, run: str) -> None:
        self.root = f"runs/{run}/"
        self.events = self.root + "events/"
        self.checkpoints = self.root + "checkpoints/"
        self.watched = self.root + "watched.json"
        self.watchers = self.root + "watchers/"  # the heartbeat of each watcher that acts
        self.watcher_logs = self.root + "watcher-logs/"  # one for each start of the cloud watcher
        self.cancel = self.root + "cancel.json"
        self.summary = f"{self.SUMMARIES}{run}.json"

    def event(self, number: int) -> str:
        return f"{self.events}{number:06}.json"

    def attempt(self, attempt: int) -> str:
        return f"{self.root}attempts/{attempt}/"

    def stop(self, attempt: int) -> str:
        """The first cause for the attempt to end. Every host stops when it appears."""
        return self.attempt(attempt) + "stop.json"

    def saved(self, attempt: int) -> str:
        """Exists once the hosts have saved what the attempt had left unsaved."""
        return self.attempt(attempt) + "saved"

    def statuses(self, attempt: int) -> str:
        return self.attempt(attempt) + "status/"

    def status(self, attempt: int, host: int) -> str:
        return f"{self.statuses(attempt)}host-{host}.json"

    def log(self, attempt: int, host: int) -> str:
        return f"{self.attempt(attempt)}logs/host-{host}/"

    def log_part(self, attempt: int, host: int, part: int) -> str:
        return f"{self.log(attempt, host)}{part:06}.log"

    def progress(self, attempt: int, host: int) -> str:
        return f"{self.attempt(attempt)}progress/host-{host}.json"

    def evidence(self, attempt: int, host: int) -> str:
        """Python's stacks after a stall, and the TPU driver's log after a crash."""
        return f"{self.attempt(attempt)}evidence/host-{host}/"

    def manifests(self, attempt: int) -> str:
        return self.attempt(attempt) + "snapshots/"

    def manifest(self, attempt: int, host: int) -> str:
        return f"{self.manifests(attempt)}host-{host}.json"

    def data(self, attempt: int, host: int) -> str:
        """The contents of snapshots. Manifests name them from the run's folder on, and so does this."""
        return f"attempts/{attempt}/data/host-{host}/"

    def backups(self, attempt: int) -> str:
        """Copies of the single files in the checkpoint folder, until the attempt has ended."""
        return self.attempt(attempt) + "backups/"

    def backup_index(self, attempt: int) -> str:
        return self.backups(attempt) + "index.json"

    def torn(self, attempt: int) -> str:
        """Half-written files that were taken out of the checkpoint folder."""
        return self.attempt(attempt) + "torn/"


class HostPaths:
    def __init__(self, home: Path | None = None) -> None:
        self.root = (home or Path.home()) / HOST_FOLDER
        self.notice = self.root / "preempted"  # a local host's preemption notice
        self.unsaved = self.root / "unsaved"  # holds a file for each attempt whose outputs are not in the bucket
        self.busy = self.root / "busy.lock"  # held by the supervisor
        self.job_lock = self.root / "job.lock"  # held by the job itself
        self.current = self.root / "current.json"  # the latest job
        self.last_setup = self.root / "setup.json"  # the latest environment
        self.store_lock = self.root / "store.lock"  # held while environments are built or removed
        self.bundles = self.root / "bundles"
        self.spares = self.root / "spares"
        self.envs = self.root / "envs"
        self.resolved = self.root / "resolved"
        self.runs = self.root / "runs"
        self.synced = self.root.parent / "synced"  # the project as of the latest `sync`
        self.sync_record = self.root / "synced.json"  # the digest of that tree; null while it changes
        self.sync_manifest = self.root / "synced-files.json"
        self.sync_lock = self.root / "synced.lock"
        self.scratch_outputs = self.root.parent / "outputs"  # of commands that are no part of a run
        self.detached = self.root / "detached"  # logs of `exec --detach`

    def work(self, run: str) -> Path:
        return self.runs / run / "work"

    def unpacked(self, run: str) -> Path:
        """What the run's folder held of the code before anything ran there."""
        return self.runs / run / "unpacked.json"

    def leftovers(self, run: str) -> Path:
        """What is left of older runs, until this run's housekeeping removes it."""
        return self.runs / run / "leftovers"

    def outputs(self, run: str) -> Path:
        return self.runs / run / "outputs"

    def attempt(self, run: str, attempt: int) -> Path:
        return self.runs / run / f"attempt-{attempt}"

    def log(self, run: str, attempt: int) -> Path:
        return self.attempt(run, attempt) / "log"

    def stop(self, run: str, attempt: int) -> Path:
        return self.attempt(run, attempt) / "stop.json"

    def status(self, run: str, attempt: int) -> Path:
        return self.attempt(run, attempt) / "status.json"
