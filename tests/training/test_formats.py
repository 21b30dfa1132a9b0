"""Files as they are published: formats, compression, folders, and the forms of a record."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tempfile
from pathlib import Path

import fsspec.compression
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.training.helpers import chat, corpus_of, load, marked, tokens_of, turns
from training.data import files, formats
from training.errors import UserError

LINE = b'{"text": "\\u00e9\\nb", "id": 7}\n'


def zstd(data):
    buffer = io.BytesIO()
    with fsspec.compression.compr["zstd"](buffer, mode="wb") as file:
        file.write(data)
    return buffer.getvalue()


def table(rows, kind="parquet", **options):
    buffer, made = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    if kind == "parquet":
        pyarrow.parquet.write_table(made, buffer, **options)
    else:
        with getattr(pyarrow.ipc, kind)(buffer, made.schema) as writer:
            writer.write_table(made)
    return buffer.getvalue()


SPELLINGS = {
    "a.txt": "é\nb".encode(),
    "A.TXT": "é\r\nb\r\n\r\n".encode("utf-8-sig"),
    "a.txt.gz": gzip.compress("é\nb".encode()),
    "a.jsonl": LINE,
    "excel.csv": 'sep=;\r\nid;text\r\n7;"é\nb"\r\n'.encode(),
    "A.JSONL": '\r\n{"Text": "é\\nb"}\r\n\r\n{"text": ""}\r\n'.encode("utf-8-sig"),
    "a.jsonl.xz": lzma.compress(LINE),
    "a.jsonl.zst": zstd(LINE),
    "a.json.bz2": bz2.compress(LINE),
    "train.jsonl-00000-of-00001": LINE,
    "train.jsonl.gz-00000-of-00001": gzip.compress(LINE),
    "train.jsonl.3.gz": gzip.compress(LINE),
    "xaa": LINE,
    "array.json": '\r\n[\r\n  {"text": "é\\nb"}\r\n]'.encode("utf-8-sig"),
    "a.csv": 'id,text\n7,"é\nb"\n'.encode(),
    "excel.CSV": '\r\nID; Text\r\n7;"é\r\nb"\r\n;\r\n\r\n'.encode("utf-8-sig"),
    "spaced.csv": 'id, text\n7, "é\nb"\n'.encode(),
    "a.tsv": 'text\tid\n"é\nb"\t7'.encode(),
    "a.parquet": table([{"id": 7, "text": "é\nb"}]),
    "stream.arrow": table([{"text": "é\nb"}], "new_stream"),
    "file.arrow": table([{"text": "é\nb"}], "new_file"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_file_gives_the_same_tokens(tmp_path, name):
    (tmp_path / name).write_bytes(SPELLINGS[name])
    assert bytes(tokens_of(tmp_path / name)) == "é\nb\0".encode()


@pytest.mark.parametrize(("name", "text"), [("a.txt", LINE.strip()), ("notes.md", b"{braces} are text")])
def test_text_that_looks_like_json_stays_text(tmp_path, name, text):
    (tmp_path / name).write_bytes(text)
    assert bytes(tokens_of(tmp_path / name)) == text + b"\0"


HELLO = "user: Hi\0assistant: «Hello\0»"
FORMS = [
    ({"messages": turns("Hi", "Hello")}, HELLO),
    ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, HELLO),
    ({"messages": turns([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}], [{"text": "Hello"}])}, HELLO),
    ({"instruction": "Hi", "input": "", "output": "Hello", "text": "### Instruction: Hi"}, HELLO),
    ({"instruction": "Add", "context": "1 2", "response": "3"}, "user: Add\n\n1 2\0assistant: «3\0»"),
    ({"system": "Be kind", "instruction": "Hi", "output": "Hello"}, "system: Be kind\0" + HELLO),
    ({"prompt": "1+2=", "completion": "3"}, "1+2=«3\0»"),
    ({"prompt": turns("a", "b", "Hi"), "completion": turns("", "Hello")[1:]}, "user: a\0assistant: b\0" + HELLO),
]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(("record", "expected"), FORMS)
def test_each_form_of_record_trains_on_its_answers(tmp_path, kind, record, expected):
    path = tmp_path / f"a.{kind}"
    if kind == "csv":
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([record, cells])
    else:
        path.write_bytes(table([record]) if kind == "parquet" else json.dumps(record).encode())
    assert marked(path) == expected


def test_a_text_field_wins_over_the_other_forms_and_a_typo_is_not_passed_over(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"Code": "a", "text": "no"}\n{"body": "b", "prompt": "no", "output": "no"}')
    assert bytes(tokens_of(tmp_path / "a.jsonl", text_field=["code", "body"])) == b"a\0b\0"
    with pytest.raises(UserError, match=r'a\.jsonl:1: expected an object with "cdoe".* the fields code, text'):
        tokens_of(tmp_path / "a.jsonl", text_field="cdoe")


BAD_RECORDS = [
    (b'{"text": "a"', "not JSON"),
    (b'{"content": "a"}', "found the fields content. To train on another field, set data.text_field"),
    (b"[1]", "but found [1]"),
    (b'{"text": null}', 'but found {"text": null}'),
    (b'{"text": 7}', "must be a string, but is 7"),
    (b'{"text": "\xff"}', "not UTF-8"),
    (b'{"text": "\\ud800"}', "half of a surrogate pair"),
    (b'{"messages": 7}', "must be a list"),
    (b'{"messages": [{"role": "bot", "content": "a"}]}', "role 'bot'"),
    (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', 'part of type "image"'),
    (b'{"messages": [{"role": "assistant", "content": null}]}', '"content" of message 1 must be a string'),
    (b'{"messages": [{"role": "assistant", "tool_calls": [1]}]}', '"name" of a call in message 1'),
    (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', '"weight" of message 1 is 0.5'),
    (chat("no answer").encode(), "nothing to learn"),
]


@pytest.mark.parametrize(("line", "message"), BAD_RECORDS)
def test_a_bad_record_stops_the_run_at_its_line_or_is_skipped_and_counted(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}')
    with pytest.raises(UserError, match=rf"a\.jsonl:3: .*{re.escape(message)}"):
        tokens_of(tmp_path / "a.jsonl")
    assert bytes(tokens_of(tmp_path / "a.jsonl", skip_bad=True)) == b"a\0b\0"
    assert corpus_of(tmp_path / "a.jsonl", skip_bad=True).index.skipped == 1


UNUSABLE = [
    ("a.npy", b"\x93NUMPY", "Convert it"),
    ("a.parquet", b"PAR1", "Cannot read"),
    ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "Cannot read"),
    ("a.txt.xz", b"not xz at all", "Cannot read"),
    ("a.txt.zst", b"not zstd at all", "Cannot read"),
    ("b.txt.zst", zstd(bytes(range(32, 127)) * 99)[:-9], "Cannot read"),
    ("a.json", b'[\n{"text": "a"},\n{"text": }]', r"a\.json:3: not JSON"),
    ("a.csv", b'text,id\n"a\nb",1\nc,d,2\n', r"a\.csv:4: it has 3 cells, but the header has 2"),
    ("b.csv", b'text\nfine\n"never closed\n', r"b\.csv:3: not CSV"),
    ("c.csv", b"text,Text\na,b\n", "two columns are named 'text'"),
    ("a.txt", b"a few words\n" * 20_000 + b"caf\xe9", r"a\.txt:20001: this is not UTF-8"),
    ("a.jsonl", LINE + chat("a", "b").encode(), r"a\.jsonl:2: text and chat cannot be mixed"),
    ("empty.txt", b"", "no text"),
    ("short.txt", b"short", "is too small"),
    (".hidden", b"text" * 99, "No file matches"),
]


@pytest.mark.parametrize(("name", "content", "message"), UNUSABLE, ids=[case[0] for case in UNUSABLE])
def test_unusable_data_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(f"data.train={tmp_path}")


def test_a_long_file_is_one_document_and_no_word_is_cut(tmp_path, word_tokenizer, monkeypatch):
    monkeypatch.setattr(formats, "CHARACTERS", 16)
    (tmp_path / "a.txt").write_text("one two  three\nfour " * 20)
    assert tokens_of(tmp_path / "a.txt", word_tokenizer) == [1, *[6, 7, 8, 9] * 20, 2]


@given(
    texts=st.lists(st.text("aé😀", max_size=9), min_size=1, max_size=12),
    newline=st.sampled_from(["\n", "\r\n", "\n\n", "\r"]),
    count=st.integers(2, 40),
    parquet=st.booleans(),
)
def test_the_pieces_of_a_file_hold_each_row_once_and_know_its_line(texts, newline, count, parquet):
    rows = [{"text": text} for text in texts]
    lines = newline.join(json.dumps(row, ensure_ascii=False) for row in rows).encode("utf-8-sig")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.parquet" if parquet else "a.jsonl")
        path.write_bytes(table(rows, row_group_size=2) if parquet else lines)
        [file] = files.find(str(path))

        def read(count):
            pieces = [formats.Piece(file, number, count) for number in range(count)]
            return [(piece.where(number), row) for piece in pieces for number, row in formats.read(piece)]

        assert read(count) == read(1) and [row for _, row in read(1)] == rows


def folder_of(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return lambda *how: " ".join(str(Path(file.url).relative_to(root)) for file in files.find(*how))


@pytest.mark.parametrize(
    ("names", "train", "held_out"),
    [
        ("b.txt sub/c.txt a.txt README.md LICENSE", "a.txt b.txt sub/c.txt", "a.txt b.txt sub/c.txt"),
        ("README.md data/train-0.jsonl data/test-0.jsonl", "data/train-0.jsonl", "data/test-0.jsonl"),
        ("dataset_dict.json train/0.arrow train/state.json test/0.arrow dev/0.arrow", "train/0.arrow", "dev/0.arrow"),
        ("Train.RAW wiki.valid.raw", "Train.RAW", "wiki.valid.raw"),
    ],
)
def test_a_folder_gives_only_the_data_of_the_split(tmp_path, names, train, held_out):
    find = folder_of(tmp_path, names)
    assert (find(str(tmp_path)), find(str(tmp_path), "validation")) == (train, held_out)


@pytest.mark.parametrize("names", ["data.jsonl test.jsonl", "test.jsonl", "test.jsonl train.jsonl unsupervised.jsonl"])
def test_a_folder_whose_splits_are_unclear_asks_for_a_glob(tmp_path, names):
    find = folder_of(tmp_path, names)
    with pytest.raises(UserError, match=r"holds test\.jsonl, which is named like another split"):
        find(str(tmp_path))
    assert find(f"{tmp_path}/**") == names


def test_a_script_beside_the_records_is_not_taken_for_text(tmp_path):
    find = folder_of(tmp_path, "build.py data/part.jsonl.gz")
    with pytest.raises(UserError, match=r"holds build\.py, which may not be data.* such as '(.*)', or") as refusal:
        find(str(tmp_path))
    assert find(re.search("such as '(.*)', or", str(refusal.value))[1]) == "data/part.jsonl.gz"


def test_links_are_read_whole_as_in_the_hubs_cache(tmp_path):
    (tmp_path / "blob").write_bytes(LINE * 100)
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/train.jsonl").symlink_to("../blob")
    assert [file.size for file in files.find(f"{tmp_path}/snapshot")] == [100 * len(LINE)]


@pytest.mark.parametrize("again", ["a.txt", "./a.txt", "*.txt", "link.txt"])
def test_a_source_named_twice_is_refused(tmp_path, monkeypatch, again):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("text " * 99)
    Path("link.txt").symlink_to("a.txt")
    with pytest.raises(UserError, match=r"is named twice.*data\.weights"):
        load(f"data.train=[a.txt,'{again}']")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet"])
def test_a_git_lfs_pointer_is_not_taken_for_data(tmp_path, name):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456789\n")
    with pytest.raises(UserError, match="git lfs pull"):
        list(formats.read(formats.Piece(*files.find(str(tmp_path / name)))))


def test_json_that_python_cannot_hold_is_a_bad_record(tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"id": {"1" * 5000}}}\n{{"text": "a"}}\n')
    (_, bad), (_, good) = formats.read(formats.Piece(*files.find(str(tmp_path / "a.jsonl"))))
    assert ("too long a number" in str(bad), good) == (True, {"text": "a"})
