import io
from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from launcher.host.wire import frame, frames


@given(st.lists(st.tuples(st.binary(min_size=1, max_size=1), st.binary(max_size=300))), st.floats(0, 1))
def test_a_stream_that_is_cut_anywhere_gives_exactly_its_whole_frames(sent, share):
    framed = [frame(*each) for each in sent]
    stream = b"".join(framed)
    cut = round(share * len(stream))
    whole = [each for each, end in zip(sent, accumulate(map(len, framed)), strict=True) if end <= cut]
    assert list(frames(io.BytesIO(stream[:cut]).read)) == whole
