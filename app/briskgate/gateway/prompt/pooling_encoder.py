"""Turns texts into what a pooling model takes."""

from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, cast

import tokenizers
from tokenizers.normalizers import BertNormalizer

from briskgate.errors import InvalidRequestError, StartupError
from briskgate.gateway.pooling import EmbedRequest, Input, RerankRequest, Truncation
from briskgate.gateway.prompt.pooling_template import PoolingTemplate
from briskgate.gateway.prompt.tokenizer import open_tokenizer
from briskgate.hashing import digest
from briskgate.model_files import read_json
from briskgate.protocol import ModelFacts, PoolingFacts, Source, Task

GENERIC_TOKENIZERS = ("PreTrainedTokenizer", "TokenizersBackend")
BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
FOREIGN_IDS = (
    "Token ids must be this model's own. With LangChain's OpenAIEmbeddings, set "
    "check_embedding_ctx_length=False, so that it sends text."
)


class EncodedText(NamedTuple):
    ids: list[int]
    types: list[int]  # empty unless it is a pair
    is_cut: bool = False


class _Frame(NamedTuple):
    """The tokens that a tokenizer or a template puts around one text, or around two."""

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
    """Without a chat template, texts are tokenized bare and then framed, so a query is read once
    for all its documents."""

    def __init__(self, name: str, source: Source, facts: ModelFacts, task: Task | None) -> None:
        folder = Path(source.tokenizer_folder)
        file, self._tokenizer = open_tokenizer(folder)
        self._tokenizer.encode_special_tokens = True  # a user's "[SEP]" is text
        config = read_json(folder / "tokenizer_config.json", optional=True)
        normalizing = _configure_normalizer(self._tokenizer, config)
        self._keeps_end = config.get("truncation_side") == "left"
        self.facts = facts
        self.pooling = cast(PoolingFacts, facts.pooling)
        self._format = self.pooling.text_format
        self._name = name

        roles = ("query", "document") if task == "rerank" else ("user",)
        self._template = None
        self._prefix = ""
        if self._format.messages:
            self._template = PoolingTemplate(source, self._format, roles)
            around = self._template.surroundings
            self._frame = _Frame(around, [[0] * len(each) for each in around], [0] * len(roles))
        else:
            self._prefix = self._format.prompt
            self._frame = _read_frame(self._tokenizer.encode("a", "a" if len(roles) > 1 else None))
        # A space at its end belongs to the text's first token.
        (self._prefix_ids,) = self._tokenize([self._prefix.rstrip(" ")])
        self._least = self._frame.length + len(self._prefix_ids) + len(roles)
        if facts.context < self._least:
            raise StartupError(f"A context of {facts.context} leaves no room for text.")
        reading = (self._format, normalizing, self._template and self._template.fingerprint)
        self.fingerprint = digest(facts.fingerprint, facts.context, file, reading, self._keeps_end)

    def encode_inputs(self, request: EmbedRequest, places: list[int]) -> list[EncodedText]:
        """Of the inputs at these places. Truncation spares the prompt and the template's text."""
        inputs = [request.inputs[place] for place in places]
        tokenized = iter(self._encode_texts([each for each in inputs if isinstance(each, str)]))
        limit, keeps_end = self._limit(request.truncation)
        opening, closing = map(len, self._frame.controls)
        head = opening + len(self._prefix_ids) if keeps_end else limit - closing
        encoded = []
        for place, each in zip(places, inputs, strict=True):
            where = f"input[{place}]"
            text = next(tokenized) if isinstance(each, str) else self._framed(each, where)
            if not text.ids:
                raise InvalidRequestError(f"{where} has no tokens.", param=where)
            if len(text.ids) > limit and not request.truncation:
                raise self._too_long(where, len(text.ids), each)
            encoded.append(EncodedText(_cut(text.ids, limit, head), _cut(text.types, limit, head)))
        return encoded

    def encode_pairs(self, request: RerankRequest) -> list[EncodedText]:
        """Truncation takes from the longer of a query and its document."""
        query, *documents = self._tokenize([self._prefix + request.query, *request.documents])
        limit, keeps_end = self._limit(request.truncation)
        room = limit - self._frame.length
        prefix = len(self._prefix_ids)
        encoded = []
        for place, whole in enumerate(documents):
            document = whole[: request.document_tokens]
            if self._template and len(document) == len(whole):
                pair = EncodedText(
                    self._template.encode(request.query, request.documents[place]), []
                )
            else:
                pair = self._frame.around(query, document)
            is_too_long = len(pair.ids) > limit
            if is_too_long:
                if not request.truncation:
                    where = "query" if len(query) > room else f"documents[{place}]"
                    raise self._too_long(where, len(pair.ids), "")
                share = max(room // 2, room - len(document), prefix + 1)
                kept = _cut(query, share, prefix if keeps_end else share)
                rest = room - len(kept)
                pair = self._frame.around(kept, _cut(document, rest, 0 if keeps_end else rest))
            encoded.append(pair._replace(is_cut=is_too_long or len(document) < len(whole)))
        return encoded

    def _encode_texts(self, texts: list[str]) -> list[EncodedText]:
        if self._template:
            return [EncodedText(self._template.encode(text), []) for text in texts]
        return list(
            map(self._frame.around, self._tokenize([self._prefix + each for each in texts]))
        )

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        cased = [text.lower() for text in texts] if self._format.lowercases else texts
        return [each.ids for each in self._tokenizer.encode_batch_fast(cased, False, False)]

    def _limit(self, truncation: Truncation | None) -> tuple[int, bool]:
        """The most tokens that an input may have, and whether a longer one keeps its end."""
        asked = truncation or Truncation()
        limit = max(self._least, min(asked.tokens or self.facts.context, self.facts.context))
        return limit, self._keeps_end if asked.keeps_end is None else asked.keeps_end

    def _framed(self, ids: list[int], where: str) -> EncodedText:
        """Only the control tokens around them show that ids are not another tokenizer's."""
        if not 0 <= min(ids) <= max(ids) < self.facts.vocab_size:
            message = f"{where} has an id outside the vocabulary of {self._name}. {FOREIGN_IDS}"
            raise InvalidRequestError(message, param=where)
        opening, closing = self._frame.controls
        if self._template and len(opening) > 1:
            opening = opening[:-1]  # its last, such as a space, may have merged with the text
        end = len(ids) - len(closing)
        if not (self._frame.length and ids[: len(opening)] == opening and ids[end:] == closing):
            wanted = "ids within its control tokens" if self._frame.length else "no ids"
            message = f"{where} is refused, as {self._name} takes text, and {wanted}. {FOREIGN_IDS}"
            raise InvalidRequestError(message, param=where)
        if self._template:
            return EncodedText(ids, [])
        bare = ids[len(opening) : end]
        has_prefix = bare[: len(self._prefix_ids)] == self._prefix_ids
        return self._frame.around(bare if has_prefix else self._prefix_ids + bare)

    def _too_long(self, where: str, tokens: int, given: Input) -> InvalidRequestError:
        what = f"{where}, with the query," if where.startswith("documents") else where
        hint = "" if isinstance(given, str) else f" {FOREIGN_IDS}"
        return InvalidRequestError(
            f"{what} has {tokens:,} tokens, and {self._name} takes {self.facts.context:,}. Shorten "
            f'it, or send "truncate": true.{hint}',
            param=where,
            code="context_length_exceeded",
        )


def _cut(ids: list[int], limit: int, head: int) -> list[int]:
    """Keeps the first `head`, and as many of the last as then fit."""
    return ids if len(ids) <= limit else ids[:head] + ids[len(ids) - (limit - head) :]


def _configure_normalizer(tokenizer: tokenizers.Tokenizer, config: dict[str, Any]) -> list[object]:
    """transformers builds BERT's from the config, whatever tokenizer.json says. Returns that."""
    is_generic = str(config.get("tokenizer_class")).startswith(GENERIC_TOKENIZERS)
    if is_generic or not isinstance(normalizer := tokenizer.normalizer, BertNormalizer):
        return []
    for key in BERT_OPTIONS.keys() & config.keys():
        setattr(normalizer, BERT_OPTIONS[key], config[key])
    return [config.get(key) for key in BERT_OPTIONS]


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
