"""Whatever a sweep's values are, they come out of its file and reach the job as they were written."""

import csv
import json
import subprocess
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from launcher.common.errors import UsageError
from launcher.experiments.parameters import command, environment, read_sets

VALUES = st.text("ab1.,;\t\n \"'$`\\{}*é", min_size=1, max_size=8).map(lambda text: f"<{text}>")
SETS = st.lists(st.fixed_dictionaries({"lr": VALUES, "model.size": VALUES}), min_size=1, max_size=4)


@given(SETS, st.sampled_from([",", ";", "\t", "json"]), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_a_file_gives_the_sets_that_were_saved(tmp_path_factory, sets, delimiter, ending, has_bom):
    path = tmp_path_factory.mktemp("sets") / "sets"
    with path.open("w", newline="", encoding="utf-8-sig" if has_bom else "utf-8") as file:
        if delimiter == "json":
            file.writelines(json.dumps(each) + ending for each in sets)
        else:
            writer = csv.DictWriter(file, list(sets[0]), delimiter=delimiter, lineterminator=ending)
            writer.writeheader()
            writer.writerows(sets)
    assert read_sets(path) == sets


@given(st.lists(st.sampled_from([b"lr", b"1", b",", b";", b'"', b"\n", b"\r", b"{", b"}", b"[", b"]", b":", b"\xff"])))
def test_any_file_is_read_or_refused_in_words(tmp_path_factory, pieces):
    path = tmp_path_factory.mktemp("sets") / "sets"
    path.write_bytes(b"".join(pieces))
    with suppress(UsageError):
        assert all(read_sets(path))


@given(VALUES, st.sampled_from(["{x}", "'{x}'", '"{x}"']))
def test_a_shell_never_reads_a_value_as_code(value, placeholder):
    (line,) = command([f"printf %s {placeholder}"], {"x": value})
    done = subprocess.run(["/bin/sh", "-c", line], env=environment({"x": value}), capture_output=True, check=True)
    assert done.stdout.decode() == value
