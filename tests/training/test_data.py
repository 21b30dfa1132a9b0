import gzip
import json
import re
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from training import arguments
from training.data import corpus, records, rows, shards, tokenizer
from training.errors import UserError
from training.loss import IGNORE


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return json.dumps({"messages": [{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]}) + "\n"


def tokens_of(*paths, name="bytes"):
    found = corpus.from_files([str(path) for path in paths], tokenizer.load(str(name)))
    return found.read("tokens", 0, found.index.tokens).tolist()


def load(*words):
    return rows.load(arguments.parse(["tiny", *words]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é\nb".encode()),
        ("A.TXT", "é\r\nb\r\n\r\n".encode("utf-8-sig")),
        ("a.txt.gz", gzip.compress("é\nb".encode(), mtime=0)),
        ("a.jsonl", b'{"text": "\\u00e9\\nb", "id": 7}'),
        ("A.JSONL", '\r\n{"Text": "é\\nb"}\r\n\r\n{"text": ""}\r\n'.encode("utf-8-sig")),
    ],
)
def test_every_spelling_of_a_file_gives_the_same_tokens(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert bytes(tokens_of(tmp_path / name)) == "é\nb\0".encode()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not JSON"),
        (b'{"content": "a"}', 'either "text" or "messages"'),
        (b"[1]", 'either "text" or "messages"'),
        (b'{"text": null}', "must be a string, but is null"),
        (b'{"text": "\xff"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "half of a surrogate pair"),
        (b'{"messages": "hi"}', "must be a list"),
        (b'{"messages": [{"role": "bot", "content": "a"}]}', "role 'bot'"),
        (b'{"messages": [{"role": "user", "content": ["a"]}]}', '"content" of message 1 must be a string'),
        (b'{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "not supported"),
        (chat("no answer").encode(), "nothing to learn"),
        (chat("a", "b").encode(), "cannot be mixed"),
    ],
)
def test_a_bad_record_is_reported_with_its_file_and_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(UserError, match=rf"a\.jsonl:3: .*{re.escape(message)}"):
        tokens_of(tmp_path / "a.jsonl")


def test_a_bad_byte_far_into_a_text_file_has_its_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a few words\n" * 20_000 + b"caf\xe9")
    with pytest.raises(UserError, match=r"a\.txt:20001: this is not UTF-8"):
        tokens_of(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1", "Convert it"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "Cannot read"),
        ("a.txt", b"", "no text"),
        ("a.txt", b"short", "data.train is too small"),
        (".hidden", b"text" * 99, "No file matches"),
    ],
)
def test_unusable_data_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(f"data.train={tmp_path}")


def test_folders_and_globs_are_read_in_sorted_order(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("sub/c", "b", "a"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert bytes(tokens_of(tmp_path)) == bytes(tokens_of(tmp_path / "**/*.txt")) == b"a\0b\0sub/c\0"


def test_a_long_file_is_one_document_and_no_word_is_cut(tmp_path, word_tokenizer, monkeypatch):
    monkeypatch.setattr(records, "PIECE", 16)
    (tmp_path / "a.txt").write_text("one two  three\nfour " * 20)
    assert tokens_of(tmp_path / "a.txt", name=word_tokenizer) == [1, *[6, 7, 8, 9] * 20, 2]


def test_only_answers_carry_loss(tmp_path, word_tokenizer):
    (tmp_path / "a.jsonl").write_text(chat("one", "two", "three", "four one") * 2)
    for name, answers in ((word_tokenizer, "two </s> four one </s>"), ("bytes", "two\0four one\0")):
        dataset = load(f"data.train={tmp_path}/a.jsonl", f"data.tokenizer={name}", "context=64")
        inputs, targets = dataset.held_out.get(0)
        counted = np.flatnonzero(targets != IGNORE)
        assert dataset.tokenizer.decode(targets[counted].tolist()) == answers
        assert (inputs[counted[:-1] + 1] == targets[counted[:-1]]).all()


def test_the_exported_byte_tokenizer_is_the_byte_tokenizer(tmp_path):
    for name, data in tokenizer.Bytes().files().items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "a.jsonl").write_text(chat("né <0x41>", "oui"))
    assert tokens_of(tmp_path / "a.jsonl", name=tmp_path) == tokens_of(tmp_path / "a.jsonl")


def test_conversations_longer_than_the_context_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text(chat("a", "b" * 30) + chat("a", "b") + chat("a" * 30, "b"))
    assert load(f"data.train={tmp_path}/a.jsonl", "context=24").train.too_long() == 2


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", r"a\.jsonl:1: .*roles must alternate"),
        ("{{ messages[-1].content }}", "rewrites earlier turns"),
    ],
)
def test_a_template_that_cannot_mark_answers_is_refused(tmp_path, word_tokenizer, template, message):
    (word_tokenizer / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": template}))
    (tmp_path / "a.jsonl").write_text(chat("one", "two"))
    with pytest.raises(UserError, match=message):
        tokens_of(tmp_path / "a.jsonl", name=word_tokenizer)


@given(size=st.integers(60, 250), context=st.integers(1, 20), epoch=st.integers(0, 50))
def test_training_rows_never_touch_held_out_text(size, context, epoch):
    index = corpus.Index(tokenizer="", tokenizer_sha256="", token_type="<u2", tokens=size + 99)
    counting = corpus.Corpus(index, lambda _, start, stop: np.arange(size + 99, dtype="<u2").tobytes()[start:stop])
    part = rows.Rows(counting, 0, size, context)
    inputs, targets = np.concatenate([part.get(n, epoch) for n in range(len(part))], axis=1)
    assert (targets == inputs + 1).all() and targets.max() < size
    assert len(set(targets)) > size - 3 * context


@given(texts=st.lists(st.text("ab é\n", min_size=1, max_size=30), min_size=1, max_size=4), data=st.data())
def test_shards_give_back_any_slice(texts, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        shards.write([f"{folder}/a.jsonl"], tokenizer.Bytes(), f"{folder}/out", data.draw(st.integers(7, 99)))
        whole = "".join(text + "\0" for text in texts).encode()
        start = data.draw(st.integers(0, len(whole) - 1))
        stop = data.draw(st.integers(start + 1, len(whole)))
        assert bytes(shards.find([f"{folder}/out"]).read("tokens", start, stop).tolist()) == whole[start:stop]


@pytest.fixture
def sharded(tmp_path, word_tokenizer):
    (tmp_path / "a.jsonl").write_text(chat("one", "two") + chat("three", "four four") * 9)
    shards.write([f"{tmp_path}/a.jsonl"], tokenizer.load(str(word_tokenizer)), f"{tmp_path}/out", shard_bytes=50)
    return tmp_path / "out"


def test_shards_equal_their_source_and_bring_their_tokenizer(sharded, tmp_path, word_tokenizer):
    direct = load(f"data.train={tmp_path}/a.jsonl", f"data.tokenizer={word_tokenizer}").train
    word_tokenizer.rename(tmp_path / "gone")
    stored = load(f"data.train={sharded}").train
    assert stored.corpus.index.sha256 == direct.corpus.index.sha256 and len(stored) == 9
    assert all((stored.get(n) == direct.get(n)).all() for n in range(9))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda out: (out / "tokens-00001.bin").write_bytes(b"x"), "tokens-00001.bin is missing or cut short"),
        (lambda out: (out / "shards.json").unlink(), "did not finish"),
        (lambda out: (out / "shards.json").write_text('{"format": 2}'), "newer version"),
        (lambda out: shards.write(["python-docs"], tokenizer.Bytes(), str(out)), "already holds shards"),
        (lambda out: load(f"data.train={out}", "data.tokenizer=bytes"), "differs from bytes"),
    ],
)
def test_shards_that_cannot_be_trusted_are_refused(sharded, harm, message):
    with pytest.raises(UserError, match=message):
        harm(sharded)
        load(f"data.train={sharded}")


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    peaks = []
    for megabytes in (8, 32):
        (tmp_path / "a.txt").write_text("a word. " * (megabytes << 17))  # all on one line
        tracemalloc.start()
        load(f"data.train={tmp_path}/a.txt").train.get(99)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(("source", "out"), [("", "shards"), ("a.txt", "")])
def test_an_empty_path_is_not_the_working_directory(tmp_path, monkeypatch, source, out):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("text")
    with pytest.raises(UserError, match="A path is empty"):
        shards.write([source], tokenizer.Bytes(), out)
