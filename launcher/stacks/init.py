"""Setting a project up: our files beside the user's own, and a Pulumi stack for each config file."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from launcher.common.errors import UsageError
from launcher.common.progress import log
from launcher.common.steps import Step, describe, perform
from launcher.google.access import default_project
from launcher.machines.config import BaseConfig
from launcher.project import scaffold, templates, trainer
from launcher.project.root import Project
from launcher.pulumi.backend import LOCAL_LOGIN, Backend, project_backend
from launcher.pulumi.stack import PulumiStack, engine_of, listed


@dataclass(frozen=True)
class Init:
    folder: Path
    state: str | None = None  # a gs:// bucket for Pulumi state that a team shares
    gcp_project: str | None = None  # where that bucket is made
    copy_trainer: bool = False

    def plan(self) -> list[str]:
        return describe(self._steps()[1])

    def run(self) -> Project:
        project, steps = self._steps()
        perform(steps)
        return project

    def _steps(self) -> tuple[Project, list[Step]]:
        if project := Project.search(self.folder):
            steps = list(_upgrade_steps(project))
        else:
            project, files = scaffold.choose_layout(self.folder.resolve())
            steps = [Step(f"write {files}", partial(_write, project, files))]
        if self.copy_trainer:
            steps.append(_trainer_step(project))
        if self.state:
            steps += self._share_state(project)
        elif not Backend.of(project).logged_in:
            steps.append(Step("keep Pulumi's state in ~/.pulumi, by `pulumi login --local`", partial(_log_in, project)))
        text = "create the Pulumi stacks that have a file in stacks/ and do not exist yet"
        return project, [*steps, Step(text, partial(_create_stacks, project), "Creating the Pulumi stacks")]

    def _share_state(self, project: Project) -> Iterator[Step]:
        from launcher.pulumi.state_bucket import create_state_bucket

        match = re.fullmatch(r"gs://([a-z0-9][-_.a-z0-9]{1,61}[a-z0-9])(/[-\w./]*)?", self.state or "", re.ASCII)
        if match is None:
            raise UsageError(f"--state takes a bucket, such as gs://my-team-state, and not {self.state!r}.")
        url, bucket = match[0].rstrip("/"), match[1]
        exists = (project.pulumi_dir / "Pulumi.yaml").exists()
        if exists and (current := project_backend(project)):
            if current.rstrip("/") == url:
                return
            raise UsageError(
                f"Pulumi.yaml already keeps the state in {current}. Remove its backend key to change that."
            )
        backend = Backend.of(project)
        if os.environ.get("PULUMI_BACKEND_URL") and backend.url.rstrip("/") != url:
            raise UsageError(f"PULUMI_BACKEND_URL would override {url}. Unset it, then run tpus init again.")
        if exists and backend.url.rstrip("/") != url and (up := listed(project, backend, only_up=True)):
            raise UsageError(
                f"{', '.join(up)} would be left behind in {backend.url}. Destroy compute stacks first. "
                "A base stack moves with `pulumi stack export` and `pulumi stack import`."
            )
        source = project if exists else Project(templates.folder(), templates.folder())
        bases = [stack for name in source.stack_names() if (stack := PulumiStack(source, name, backend)).is_base]
        region = next((c.region for stack in bases if isinstance(c := stack.config(), BaseConfig)), "US")
        named = (stack.settings()["config"].get("gcp:project") for stack in bases)
        gcp_project = self.gcp_project or next(filter(None, named), None) or default_project()
        if not gcp_project:
            raise UsageError("The state bucket needs a GCP project. Add --project PROJECT.")
        text = f"create the private, versioned bucket gs://{bucket} in {gcp_project}, unless it exists"
        yield Step(text, partial(create_state_bucket, gcp_project, bucket, region), "Creating the state bucket")
        yield Step(f"name {url} as the backend in Pulumi.yaml", partial(_use_state, project, url))


def _write(project: Project, files: str) -> None:
    scaffold.write(project)
    log.info("Wrote %s.", files)


def _upgrade_steps(project: Project) -> Iterator[Step]:
    if project.program_is_outdated:
        backup = scaffold.backup_of_program(project)
        yield Step(f"move the outdated infra/ to {backup}", partial(scaffold.move_program, project, backup))
    if project.program_is_outdated or not (project.files_dir / "infra").exists():
        yield Step(f"write {project.files_dir / scaffold.PROGRAM}", partial(scaffold.write_program, project))


def _trainer_step(project: Project) -> Step:
    if found := trainer.find_copy(project, project.root):
        text = f"the copy of the trainer in {project.root / found[0]} as it is"
        return Step(f"leave {text}", partial(log.info, "Left %s.", text))
    folder, module = trainer.place_for_copy(project, hidden=scaffold.build_discovers_packages(project.root))
    if folder.exists(follow_symlinks=False) or folder.parent.is_file():
        raise UsageError(f"The trainer cannot be copied to {folder}, where you have files of your own. Rename them.")

    def copy() -> None:
        trainer.copy_to(folder, module)
        log.info("Copied the trainer to %s. Hosts now run this copy as: python -m %s", folder, module)

    return Step(f"copy the trainer to {folder}", copy)


def _log_in(project: Project) -> None:
    engine_of(project, Backend.of(project)).ask("login", LOCAL_LOGIN)
    log.info("You had no Pulumi login, so the state is kept in ~/.pulumi, by: pulumi login --local")


def _use_state(project: Project, url: str) -> None:
    file = project.pulumi_dir / "Pulumi.yaml"
    file.write_text(f"{file.read_text('utf-8-sig').rstrip()}\nbackend:\n  url: {url}\n", "utf-8")
    log.info("The state is in %s. Commit Pulumi.yaml, and teammates use it too.", url)


def _create_stacks(project: Project) -> None:
    backend = Backend.of(project)
    existing = {name.rpartition("/")[2] for name in listed(project, backend)}
    missing = [PulumiStack(project, name, backend) for name in project.stack_names() if name not in existing]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(PulumiStack.ensure_exists, missing))
    log.info("Stacks in %s: %s.", backend.url, ", ".join(project.stack_names()))
