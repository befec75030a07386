"""Turns texts into what a pooling model takes."""

import logging
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

import tokenizers

from briskgate.errors import InvalidRequestError, StartupError
from briskgate.gateway.pooling import EmbedRequest, Input, RerankRequest, Truncation
from briskgate.gateway.prompt.tokenizer import open_tokenizer
from briskgate.hashing import digest
from briskgate.protocol import ModelFacts, PoolingFacts, Source

log = logging.getLogger(__name__)

FOREIGN_IDS = (
    "Token ids must be this model's own. With LangChain's OpenAIEmbeddings, set "
    "check_embedding_ctx_length=False, so that it sends text."
)


class EncodedText(NamedTuple):
    ids: list[int]
    types: list[int]  # empty unless it is a pair


class _Frame(NamedTuple):
    """The control tokens that a tokenizer puts around one text, or around and between two."""

    controls: list[list[int]]  # before each text, and after the last
    control_types: list[list[int]]
    text_types: list[int]

    @property
    def length(self) -> int:
        return sum(map(len, self.controls))

    def around(self, *texts: list[int]) -> EncodedText:
        ids = list(self.controls[0])
        types = list(self.control_types[0])
        for index, text in enumerate(texts):
            ids += text + self.controls[index + 1]
            types += [self.text_types[index]] * len(text) + self.control_types[index + 1]
        return EncodedText(ids, types if any(types) else [])


class PoolingEncoder:
    """Texts are tokenized bare and then framed, so a query is read once for all its documents."""

    def __init__(self, name: str, source: Source, facts: ModelFacts) -> None:
        file, self._tokenizer = open_tokenizer(Path(source.tokenizer_folder))
        self._tokenizer.encode_special_tokens = True  # a user's "[SEP]" is text
        self.facts = facts
        self.pooling = cast(PoolingFacts, facts.pooling)
        self.fingerprint = digest(facts.fingerprint, facts.context, file, self.pooling.prefix)
        self._name = name
        self._single = _read_frame(self._tokenizer.encode("a"))
        self._pair = _read_frame(self._tokenizer.encode("a", "a"))
        self._has_warned_of_ids = False
        if facts.context < self._pair.length + 2:
            raise StartupError(f"A context of {facts.context} leaves no room for text.")

    def encode_inputs(self, request: EmbedRequest, places: list[int]) -> list[EncodedText]:
        """Of the inputs at these places."""
        inputs = [request.inputs[place] for place in places]
        texts = [self.pooling.prefix + each for each in inputs if isinstance(each, str)]
        tokenized = iter(self._tokenize(texts))
        room = self._room(self._single, request.truncation)
        encoded = []
        for place, each in zip(places, inputs, strict=True):
            where = f"input[{place}]"
            ids = next(tokenized) if isinstance(each, str) else self._bare(each, where)
            if len(ids) > room and not request.truncation:
                raise self._too_long(where, len(ids) + self._single.length, each)
            encoded.append(self._single.around(_cut(ids, room, request.truncation)))
            if not encoded[-1].ids:
                raise InvalidRequestError(f"{where} has no tokens.", param=where)
        return encoded

    def encode_pairs(self, request: RerankRequest) -> list[EncodedText]:
        """Truncation takes from the longer of a query and its document."""
        query, *documents = self._tokenize([request.query, *request.documents])
        truncation = request.truncation
        room = self._room(self._pair, truncation)
        encoded = []
        for place, whole in enumerate(documents):
            document = whole[: request.document_tokens]
            length = len(query) + len(document)
            if length > room and not truncation:
                where = "query" if len(query) > room else f"documents[{place}]"
                raise self._too_long(where, length + self._pair.length, "")
            kept = _cut(query, max(room // 2, room - len(document)), truncation)
            encoded.append(self._pair.around(kept, _cut(document, room - len(kept), truncation)))
        return encoded

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        cased = [text.lower() for text in texts] if self.pooling.lowercases else texts
        return [each.ids for each in self._tokenizer.encode_batch_fast(cased, False, False)]

    def _room(self, frame: _Frame, truncation: Truncation | None) -> int:
        wanted = truncation.tokens if truncation and truncation.tokens else self.facts.context
        return max(1, min(wanted, self.facts.context) - frame.length)

    def _bare(self, ids: list[int], where: str) -> list[int]:
        """Ids may come with the control tokens around them, or without."""
        if not 0 <= min(ids) <= max(ids) < self.facts.vocab_size:
            message = f"{where} has an id outside the vocabulary of {self._name}. {FOREIGN_IDS}"
            raise InvalidRequestError(message, param=where)
        opening, closing = self._single.controls
        end = len(ids) - len(closing)
        if ids[: len(opening)] == opening and ids[end:] == closing:
            return ids[len(opening) : end]
        if not self._has_warned_of_ids:
            log.warning("%s was sent ids without its control tokens. %s", self._name, FOREIGN_IDS)
        self._has_warned_of_ids = True
        return ids

    def _too_long(self, where: str, tokens: int, given: Input) -> InvalidRequestError:
        what = f"{where}, with the query," if where.startswith("documents") else where
        hint = "" if isinstance(given, str) else f" {FOREIGN_IDS}"
        return InvalidRequestError(
            f"{what} has {tokens:,} tokens, and {self._name} takes {self.facts.context:,}. Shorten "
            f'it, or send "truncate": true.{hint}',
            param=where,
            code="context_length_exceeded",
        )


def _cut(ids: list[int], room: int, truncation: Truncation | None) -> list[int]:
    return ids[max(0, len(ids) - room) :] if truncation and truncation.keeps_end else ids[:room]


def _read_frame(sample: tokenizers.Encoding) -> _Frame:
    frame = _Frame([[]], [[]], [])
    tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
    for text, run in groupby(tokens, key=lambda token: token[0]):
        _, ids, types = zip(*run, strict=True)
        if text is None:
            frame.controls[-1].extend(ids)
            frame.control_types[-1].extend(types)
        else:
            frame.text_types.append(types[0])
            frame.controls.append([])
            frame.control_types.append([])
    return frame
