from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from briskgate import sse

EVENT = '{"a": "\u2028"}'.encode()
STREAM = b": ping\r\n\r\nevent: x\ndata: %b\n\ndata:\n\ndata:[DONE]\r\n\r\ndata: cut" % EVENT


@given(st.lists(st.integers(0, len(STREAM))))
def test_events_do_not_depend_on_how_the_bytes_arrive(cuts):
    reader = sse.EventReader()
    reads = [STREAM[start:stop] for start, stop in pairwise([0, *sorted(cuts), len(STREAM)])]
    events = [event for data in reads for event in reader.feed(data)]
    assert events == [EVENT, sse.DONE]


def test_a_line_without_end_is_refused():
    reader = sse.EventReader()
    reader.feed(b"x" * sse.MAX_LINE_BYTES)
    with pytest.raises(sse.EventTooLargeError):
        reader.feed(b"x")
