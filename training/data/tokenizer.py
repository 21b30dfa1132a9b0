"""Bytes or a Hugging Face tokenizer, behind one interface."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
import tokenizers

from training.data.chat import ChatTemplate
from training.data.records import Chat, Text
from training.errors import UserError
from training.hf.repository import TOKENIZER_FILES, Repository


class Tokenizer(ABC):
    name: str
    sha256: str
    size: int
    start: list[int]  # tokens before a document
    end: list[int]  # and after it
    template: ChatTemplate

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What an exported model needs in order to tokenise in the same way."""

    def encode_records(self, group: Sequence[Text | Chat]) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Each record's tokens and, for a conversation, which of them are answers."""
        encoded = iter(self.encode([record.text for record in group if isinstance(record, Text)]))
        for record in group:
            if isinstance(record, Text):
                start = self.start if record.first else []
                end = self.end if record.last else []
                yield np.concatenate([start, next(encoded), end], dtype=np.uint32, casting="unsafe"), None
            else:
                whole, edges = self.template.answers(record)
                tokens, *prefixes = self.encode([whole, *edges])
                answers = np.zeros(len(tokens), bool)
                for before, after in batched(prefixes, 2):
                    answers[_shared(tokens, before) : _shared(tokens, after)] = True
                yield tokens, answers


class Bytes(Tokenizer):
    """UTF-8 bytes. NUL, which text never holds, ends a document or a message."""

    TEMPLATE = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )

    def __init__(self) -> None:
        self.name = self.sha256 = "bytes"
        self.size, self.start, self.end = 256, [], [0]
        self.template = ChatTemplate(self.TEMPLATE, {"eos_token": "\0"}, self.name)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        vocab = {"\0": 0} | {f"<0x{byte:02X}>": byte for byte in range(1, 256)}
        model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
        # Spelled out, because tokenizers 1 saves a newer format than transformers reads.
        twin = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "ByteFallback"}}
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "\0", "chat_template": self.TEMPLATE}
        return {"tokenizer.json": json.dumps(twin).encode(), "tokenizer_config.json": json.dumps(settings).encode()}


class HuggingFace(Tokenizer):
    def __init__(self, name: str) -> None:
        repository = Repository(name)
        self._files = {file: data for file in TOKENIZER_FILES if (data := repository.read(file)) is not None}
        if "tokenizer.json" not in self._files:
            raise UserError(f"{name} has no tokenizer.json. Set data.tokenizer to a model that has one, or to bytes.")
        try:
            self._core = tokenizers.Tokenizer.from_str(self._files["tokenizer.json"].decode("utf-8-sig")).compile()
        except Exception as error:  # the library raises no narrower class
            raise UserError(f"Cannot load tokenizer.json of {name}: {error}") from None
        self.name, self.sha256 = repository.name, hashlib.sha256(self._files["tokenizer.json"]).hexdigest()
        self.size = max(self._core.get_vocab().values()) + 1

        settings = (repository.json("special_tokens_map.json") or {}) | (repository.json("tokenizer_config.json") or {})
        special = {
            key: _content(value) for key, value in settings.items() if key.endswith("_token") and _content(value)
        }
        if "eos_token" not in special:  # older models name it only by its number
            number = (repository.json("config.json") or {}).get("eos_token_id")
            special["eos_token"] = (isinstance(number, int) and self._core.id_to_token(number)) or ""
            self._files["special_tokens_map.json"] = json.dumps(special).encode()
        eos = self._core.token_to_id(special["eos_token"])
        if eos is None:
            raise UserError(f'{name} names no token to end a document. Add "eos_token" to its tokenizer_config.json.')
        dressed = self._core.encode("a", padding=None, truncation=None).ids
        self.start, self.end = dressed[: dressed.index(self.encode(["a"])[0][0])], [eos]
        source = self._files.get("chat_template.jinja", b"").decode() or settings.get("chat_template", "")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default", "")
        self.template = ChatTemplate(source, special, name)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._core.encode_batch(list(texts), add_special_tokens=False, padding=None, truncation=None)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._core.decode(list(tokens), skip_special_tokens=False)

    def files(self) -> dict[str, bytes]:
        return self._files


def _shared(tokens: np.ndarray, prefix: np.ndarray) -> int:
    """How far the two agree. A prefix's last token may merge with what follows it in the whole text."""
    length = min(len(tokens), len(prefix))
    return int(np.append(tokens[:length] != prefix[:length], True).argmax())


def _content(token: Any) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""


def load(name: str) -> Tokenizer:
    return Bytes() if name == "bytes" else HuggingFace(name)
