"""Service accounts and their roles on the project. Every grant adds to the policy, and none replaces it."""

import asyncio
from dataclasses import dataclass

import pulumi
import pulumi_gcp as gcp
from pulumi import Input, Output, Resource, ResourceOptions

from pulumi_tpu_stacks import context
from pulumi_tpu_stacks.previous_state import PreviousState


@dataclass(frozen=True)
class Account:
    purpose: str
    email: Output[str]

    @property
    def member(self) -> Output[str]:
        return self.email.apply("serviceAccount:{}".format)


class Accounts:
    def __init__(self, project: str, owner: str, state: PreviousState, opts: ResourceOptions) -> None:
        self.project, self.owner, self.opts = project, owner, opts
        self.known = state.of_type("Account")
        self.made: list[Resource] = []

    def create(self, purpose: str, description: str) -> Account:
        account = gcp.serviceaccount.Account(
            purpose,
            project=self.project,
            account_id=f"tpus-{purpose}-{self.owner}",
            display_name=description,
            opts=self.opts,
        )
        self.made.append(account)
        is_new = purpose not in self.known and not pulumi.runtime.is_dry_run()
        return Account(purpose, account.email.apply(self._once_visible) if is_new else account.email)

    async def _once_visible(self, email: str) -> str:
        from launcher.google.accounts import await_account

        with context.plain_errors():
            await asyncio.to_thread(await_account, self.project, email)
        return email

    def path(self, account: Account) -> Output[str]:
        return Output.format("projects/{}/serviceAccounts/{}", self.project, account.email)

    def custom_role(self, name: str, role_id: str, title: str, permissions: list[str]) -> Output[str]:
        """A role with just these permissions."""
        role = gcp.projects.IAMCustomRole(
            name,
            project=self.project,
            role_id=f"{role_id}_{self.owner}",
            title=title,
            permissions=permissions,
            opts=self.opts,
        )
        self.made.append(role)
        return role.name

    def grant(self, account: Account, role: Input[str], name: str = "") -> None:
        """`name` stands for a role that is not known yet."""
        name = f"{account.purpose}-{name or str(role).removeprefix('roles/')}"
        self.made.append(
            gcp.projects.IAMMember(name, project=self.project, role=role, member=account.member, opts=self.opts)
        )
