"""Embeddings in OpenAI's form, and reranking in the form that Cohere, Jina and vLLM share."""

import base64
import json
import secrets
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, ConfigDict, Field

from briskgate.chat.messages import Json
from briskgate.errors import InvalidRequestError
from briskgate.gateway.pooling import (
    EmbedRequest,
    Input,
    Ranking,
    RerankRequest,
    Truncation,
    Vector,
    floats,
)
from briskgate.gateway.retrieval import Pooled
from briskgate.validation import Schema

MAX_TEXTS = 2048  # OpenAI's limit too
Count = Annotated[int, Field(ge=1, lt=2**31)]


def _as_list(given: object) -> object:
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    return [given] if is_one else given


class PoolingBody(Schema):
    """Each server has a name of its own for truncation, and all of them are read."""

    model_config = ConfigDict(extra="allow")
    own_fields: ClassVar[set[str]] = set()  # beside the model. They are not for upstreams as given

    model: str | None = None
    user: str | None = None
    truncate: Literal[True, False, "NONE", "START", "END"] = False
    truncation: Literal[True, False, "auto", "disabled"] = False
    truncate_prompt_tokens: int = Field(
        default=0, ge=-1, lt=2**31
    )  # -1 is all that the model takes

    def _truncation(self) -> Truncation | None:
        limit = self.truncate_prompt_tokens
        if not (limit or {self.truncate, self.truncation} - {False, "NONE", "disabled"}):
            return None
        keeps_end = self.truncate == "START" if self.truncate in ("START", "END") else None
        return Truncation(limit if limit > 0 else None, keeps_end)

    def _native(self) -> str:
        fields = self.model_dump(exclude={"model", *self.own_fields}, exclude_unset=True)
        return json.dumps(fields, sort_keys=True)


class EmbeddingsBody(PoolingBody):
    own_fields: ClassVar = {"input"}

    input: Annotated[
        list[Any],
        Field(min_length=1, max_length=MAX_TEXTS),
        BeforeValidator(_as_list, json_schema_input_type=Input | list[str] | list[list[int]]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None

    def translate(self) -> EmbedRequest:
        for index, each in enumerate(self.input):
            is_ids = isinstance(each, list) and all(type(i) is int and 0 <= i < 2**31 for i in each)
            if not (each and (is_ids or isinstance(each, str))):
                where = f"input[{index}]"
                message = f"{where} should be a text or a list of token ids, and not empty."
                raise InvalidRequestError(message, param=where)
        return EmbedRequest(
            inputs=self.input,
            dimensions=self.dimensions,
            truncation=self._truncation(),
            native=self._native(),
        )

    def answer(self, pooled: Pooled[list[Vector]]) -> Json:
        """Each vector is encoded alone, which lets other threads run between them."""

        def encoded(vector: Vector) -> str | msgspec.Raw:
            if self.encoding_format == "base64":
                return base64.b64encode(vector).decode()
            return msgspec.Raw(msgspec.json.encode(floats(vector).tolist()))

        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(pooled.result)
        ]
        return {"object": "list", "data": data, "model": pooled.model, "usage": _usage(pooled)}


class RerankBody(PoolingBody):
    own_fields: ClassVar = {"query", "documents", "return_documents", "texts", "return_text"}
    unsupported: ClassVar = {"rank_fields": [[], ["text"]], "raw_scores": [False]}

    query: str = Field(min_length=1)
    documents: list[
        Annotated[
            str,
            BeforeValidator(
                lambda given: given.get("text", given) if isinstance(given, dict) else given,
                json_schema_input_type=str | dict[str, str],
            ),
        ]
    ] = Field(default=[], max_length=MAX_TEXTS, fail_fast=True)
    top_n: int = Field(default=0, ge=0)  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: Count | None = None
    # As text-embeddings-inference has them. Its clients get its form of reply too.
    texts: list[str] = Field(default=[], max_length=MAX_TEXTS, fail_fast=True)
    return_text: bool = False
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None

    def translate(self) -> RerankRequest:
        if bool(self.documents) == bool(self.texts):
            message = "documents: give one or more, here or in texts but not in both."
            raise InvalidRequestError(message, param="documents")
        truncation = self._truncation()
        if self.max_tokens_per_doc or not self.model_fields_set & {"truncate", "truncation"}:
            truncation = truncation or Truncation()
        if truncation and self.truncation_direction:
            truncation = Truncation(truncation.tokens, self.truncation_direction.lower() == "left")
        return RerankRequest(
            query=self.query,
            documents=self.documents or self.texts,
            truncation=truncation,
            top_n=self.top_n or None,
            document_tokens=self.max_tokens_per_doc,
            native=self._native(),
        )

    def answer(self, pooled: Pooled[Ranking]) -> Json | list[Json]:
        scores, _, truncated = pooled.result
        ranked = sorted(scores.items(), key=lambda item: (-item[1], item[0]))
        results: list[Json] = []
        for index, score in ranked[: self.top_n or None]:
            result: Json = {"index": index, "score" if self.texts else "relevance_score": score}
            if self.texts and self.return_text:
                result["text"] = self.texts[index]
            elif self.documents and self.return_documents:
                result["document"] = {"text": self.documents[index]}
            results.append(result | {"truncated": True} if index in truncated else result)
        if self.texts:
            return results
        warning = f"{len(truncated)} of the documents were too long, and were ranked by a part."
        return ({"meta": {"warnings": [warning]}} if truncated else {}) | {
            "id": f"rerank-{secrets.token_hex(12)}",
            "model": pooled.model,
            "results": results,
            "usage": _usage(pooled),
        }


def _usage(pooled: Pooled[Any]) -> Json:
    return {"prompt_tokens": pooled.work.tokens, "total_tokens": pooled.work.tokens}
