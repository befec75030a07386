from hypothesis import given, settings
from hypothesis import strategies as st

from briskgate.gateway.text.stops import StopScanner


def stream(stops, pieces):
    scanner, sent = StopScanner(stops), ""
    for piece in pieces:
        text, stopped = scanner.scan(piece)
        sent += text
        if stopped:
            return sent, True
    return sent + scanner.flush(), False


@settings(max_examples=500)
@given(
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
    st.lists(st.text("abc", max_size=4)),
)
def test_any_split_stops_where_a_reader_of_single_characters_would(stops, pieces):
    text = "".join(pieces)
    ends = (text[:n] for n in range(len(text) + 1))
    read = next((end for end in ends if end.endswith(tuple(stops))), None)
    if read is None:
        assert stream(stops, pieces) == (text, False)
    else:
        longest = max((stop for stop in stops if read.endswith(stop)), key=len)
        assert stream(stops, pieces) == (read.removesuffix(longest), True)


def test_only_a_possible_start_of_a_stop_is_held_back():
    scanner = StopScanner(["blueberry"])
    assert scanner.scan("a blue") == ("a ", False)
    assert scanner.scan("s b") == ("blues ", False)


def test_a_stop_counts_only_if_it_ends_once_stopping_is_allowed():
    scanner = StopScanner(["b", "abc"])
    assert scanner.scan("b ab", may_stop=False) == ("b ", False)
    assert scanner.scan("") == ("", False)
    assert scanner.scan("c") == ("", True)
