"""Chunks that differ only in their text take a short cut, which must not show."""

import json

from hypothesis import given
from hypothesis import strategies as st

from briskgate.gateway.models.remote.providers.openai import ChunkReader

TEXTS = st.sampled_from(["a", "", '"', "\\", 'x"},"role":"y', '"content":"z"', "é\n", None])
DELTAS = st.fixed_dictionaries({"content": TEXTS}, optional={"reasoning_content": TEXTS})
CHOICES = st.fixed_dictionaries(
    {"index": st.integers(0, 1), "delta": DELTAS}, optional={"finish_reason": st.just("stop")}
)
CHUNKS = st.fixed_dictionaries(
    {"choices": st.lists(CHOICES, min_size=1, max_size=2)}, optional={"tier": st.just("a")}
)


@given(st.lists(CHUNKS, max_size=12))
def test_each_is_read_as_if_it_were_the_first(chunks):
    reader = ChunkReader("issuer")
    for chunk in chunks:
        for text in ("first", "second", chunk["choices"][0]["delta"]["content"]):
            chunk["choices"][0]["delta"]["content"] = text
            data = json.dumps(chunk).encode()
            assert reader.read(data) == ChunkReader("issuer").read(data)
