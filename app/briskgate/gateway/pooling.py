"""What is asked of a pooling model, and what it answers: vectors for texts, or scores for them."""

import math
from array import array
from typing import NamedTuple

import msgspec

from briskgate.gateway.request import guess_tokens

Input = str | list[int]
Vector = bytes  # little-endian float32, which is also what OpenAI's base64 holds
FLOAT_BYTES = 4


class Truncation(msgspec.Struct, frozen=True):
    tokens: int | None = None  # to keep, if fewer than the model takes
    keeps_end: bool | None = None  # by default, as the model's tokenizer does


class EmbedRequest(msgspec.Struct, frozen=True, kw_only=True):
    """Each field but `inputs` is in the key of every cached vector."""

    inputs: list[Input]
    dimensions: int | None = None
    truncation: Truncation | None = None  # without it, an input that is too long is refused
    native: str = "{}"  # for upstreams: the client's fields, less the model and the inputs

    def guess_prompt_tokens(self) -> int:
        return sum(map(guess_tokens, self.inputs))


class RerankRequest(msgspec.Struct, frozen=True, kw_only=True):
    query: str
    documents: list[str]
    truncation: Truncation | None = None
    top_n: int | None = None
    document_tokens: int | None = None  # to keep of each
    native: str = "{}"

    def guess_prompt_tokens(self) -> int:
        return guess_tokens(self.query) * len(self.documents) + sum(
            map(guess_tokens, self.documents)
        )


class Embedding(NamedTuple):
    vector: Vector
    tokens: int


class Ranking(NamedTuple):
    scores: dict[int, float]  # by the document's index. An upstream may give only the best
    tokens: int
    truncated: frozenset[int] = frozenset()  # the documents that were not read whole


def floats(vector: Vector) -> "array[float]":
    return array("f", vector)


def with_unit_length(vector: Vector) -> Vector:
    values = floats(vector)
    length = math.hypot(*values) or 1
    return array("f", [value / length for value in values]).tobytes()
