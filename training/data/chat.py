"""Renders a conversation with the model's own chat template, and finds the answers in it."""

from datetime import date
from functools import cached_property
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from training.data.records import Chat
from training.errors import UserError

# Some templates print today's date. A run that resumes tomorrow must still see the same tokens.
TODAY = date(2024, 7, 26)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], owner: str) -> None:
        self._source, self._special_tokens, self._owner = source, special_tokens, owner

    @cached_property
    def _template(self) -> jinja2.Template:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        return jinja.from_string(self._source)

    def render(self, messages: list[dict[str, str]], prompt_answer: bool, where: str) -> str:
        if not self._source:
            raise UserError(f"{self._owner} has no chat template. Set data.tokenizer to the model's instruct variant.")
        try:
            return self._template.render(messages=messages, add_generation_prompt=prompt_answer, **self._special_tokens)
        except Exception as error:  # a template is a program, and can raise anything
            raise self._failure(where, str(error)) from None

    def answers(self, chat: Chat) -> tuple[str, list[str]]:
        """The whole text, and for each answer two prefixes: up to its start, and past the tokens that close it."""
        whole, edges = self.render(chat.messages, False, chat.where), []
        for turn, message in enumerate(chat.messages):
            if turn and message["role"] == "assistant":
                before = self.render(chat.messages[:turn], True, chat.where)
                after = self.render(chat.messages[: turn + 1], False, chat.where)
                if not (whole.startswith(after) and after.startswith(before)):
                    reason = "it rewrites earlier turns, so the answers cannot be told from the prompts"
                    raise self._failure(chat.where, reason)
                edges += [before, after]
        return whole, edges

    def _failure(self, where: str, reason: str) -> UserError:
        return UserError(f"{where}: the chat template of {self._owner} fails here: {reason}")
