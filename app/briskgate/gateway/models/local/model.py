"""The gateway's side of a loaded model: its text, its defaults and its limits."""

import asyncio
import logging
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

import briskgate
from briskgate.engine.blocks import common_length
from briskgate.errors import InvalidRequestError, StartupError
from briskgate.gateway.prompt.fitting import Fitter
from briskgate.gateway.prompt.structure.grammar import Structure, build_structure
from briskgate.gateway.prompt.template import ChatTemplate
from briskgate.gateway.prompt.tokenizer import CHARACTERS_PER_TOKEN, Tokenizer
from briskgate.gateway.request import Chat, Message, Prompt, Request, guess_tokens
from briskgate.hashing import digest, source_digest
from briskgate.model_files import read_json
from briskgate.protocol import ModelFacts, Sampling, Source
from briskgate.settings import ModelEntry

log = logging.getLogger(__name__)

INLINE_TOKENS = 1000  # more are tokenized on a thread, so that other streams keep flowing
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class EncodedPrompt(NamedTuple):
    ids: list[int]
    echo: str
    is_blank: bool  # it has only control tokens
    dropped_turns: int


class Model:
    def __init__(self, entry: ModelEntry, source: Source, facts: ModelFacts) -> None:
        folder = Path(source.folder)
        self.entry, self.name, self.facts = entry, entry.served_name, facts
        self.tokenizer, self.template = read_text_files(source)
        config = read_json(folder / "config.json")
        generation = read_json(folder / "generation_config.json", optional=True) or config
        self._defaults = _default_sampling(generation, folder)
        self.end_tokens = list(filter(self._has_token, read_end_tokens(folder, self.tokenizer)))
        self.fingerprint = digest(
            self.facts.fingerprint,
            self.facts.context,
            self.tokenizer.fingerprint,
            self.template.source,
            self.template.tool_source,
            self._defaults,
            self.end_tokens,
            source_digest(Path(briskgate.__file__).parent),  # sampling and stopping are code too
        )
        if self.template.is_plain:
            log.warning(
                "%s has no chat template, so chats use plain User:/Assistant: turns", self.name
            )
        self._has_told_of_tools = False
        self._fitter = Fitter(self._encode_chat, self._count, facts.context)
        self._system = [Message("system", entry.system_prompt)] if entry.system_prompt else []
        self.system_tokens = self._encode_system_prompt() if self._system else []

    def structure(self, request: Request) -> Structure | None:
        if request.output.callable and not (self.template.has_tools or self._has_told_of_tools):
            log.warning(
                "The template of %s has no JSON tool calls, so tools use a plain format", self.name
            )
            self._has_told_of_tools = True
        syntax = self.template.call_syntax
        return build_structure(request.output, request.tools, syntax, self.tokenizer)

    def sampling(self, request: Request) -> Sampling:
        sampling = replace(self._defaults, **request.sampling)
        self._check_tokens(list(sampling.logit_bias), "logit_bias")
        return sampling

    async def encode(self, request: Request, budget: int) -> list[EncodedPrompt]:
        """Each result leaves room in the context for at least one token of reply."""

        def encode_one(prompt: Prompt) -> EncodedPrompt:
            (ids, dropped), echo = self._encode(prompt, budget, may_drop=request.truncate), ""
            if request.echo:
                echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(ids)
            return EncodedPrompt(ids, echo, not any(map(self.tokenizer.pieces.text, ids)), dropped)

        if sum(map(guess_tokens, request.prompts)) <= INLINE_TOKENS:
            return list(map(encode_one, request.prompts))
        return await asyncio.to_thread(lambda: list(map(encode_one, request.prompts)))

    async def encode_prediction(self, request: Request) -> list[int]:
        """As much of it as a reply could hold, or nothing if the workers do not guess."""
        text = request.prediction
        if not (text and self.entry.speculation and self.facts.runner == "cpu"):
            return []
        context = self.facts.context

        def encode() -> list[int]:
            start = self.tokenizer.shield(text[: context * CHARACTERS_PER_TOKEN])
            ids = self.tokenizer.encode(start, add_special_tokens=False, limit=len(start)) or []
            return list(filter(self._has_token, ids[:context]))

        return encode() if guess_tokens(text) <= INLINE_TOKENS else await asyncio.to_thread(encode)

    def _encode(self, prompt: Prompt, budget: int, *, may_drop: bool) -> tuple[list[int], int]:
        param, context = "messages" if isinstance(prompt, Chat) else "prompt", self.facts.context
        ids: list[int] | None
        dropped = 0
        if isinstance(prompt, Chat):
            ids, dropped = self._fitter.fit(prompt, budget, may_drop=may_drop)
        elif isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt, add_special_tokens=True, limit=context)
        else:
            ids = prompt
        if ids is None or len(ids) >= context:
            raise InvalidRequestError(
                f"This model's maximum context length is {context} tokens, and the prompt has "
                f"{len(ids) if ids else 'more than that'}, which leaves no room for a reply.",
                param=param,
                code="context_length_exceeded",
            )
        if not ids:
            raise InvalidRequestError("The prompt has no tokens.", param=param)
        self._check_tokens(ids, param)  # the kernels check no bounds
        return ids, dropped

    def _encode_chat(self, chat: Chat, limit: int) -> list[int] | None:
        """A model's own template writes its BOS itself."""
        text = self.template.render(chat)
        return self.tokenizer.encode(text, add_special_tokens=self.template.is_plain, limit=limit)

    def _count(self, text: str) -> int:
        context = self.facts.context
        ids = self.tokenizer.encode(
            self.tokenizer.shield(text), add_special_tokens=False, limit=context
        )
        return context if ids is None else len(ids)

    def _encode_system_prompt(self) -> list[int]:
        """The tokens that every chat starts with, whatever its user says."""
        try:
            one, other = (
                self._encode(
                    Chat([Message("user", text)], self._system), self.facts.context, may_drop=False
                )[0]
                for text in ("a", "?")
            )
        except InvalidRequestError as error:
            raise StartupError(f"The system prompt cannot be used. {error}") from None
        return one[: common_length(one, other)]

    def _has_token(self, id_: int) -> bool:
        return 0 <= id_ < self.facts.vocab_size

    def _check_tokens(self, ids: list[int], param: str) -> None:
        for id_ in (min(ids), max(ids)) if ids else ():
            if not self._has_token(id_):
                raise InvalidRequestError(
                    f"{param} has the token id {id_}, but this model's ids are 0 to "
                    f"{self.facts.vocab_size - 1}.",
                    param=param,
                )


def read_text_files(source: Source) -> tuple[Tokenizer, ChatTemplate]:
    tokenizer = Tokenizer(folder := Path(source.tokenizer_folder))
    return tokenizer, ChatTemplate(folder, tokenizer, Path(source.base_folder))


def read_end_tokens(folder: Path, tokenizer: Tokenizer) -> list[int]:
    ends = [tokenizer.token_id("eos_token")]
    for name in ("generation_config.json", "config.json"):
        ids = read_json(folder / name, optional=True).get("eos_token_id")
        ends += ids if isinstance(ids, list) else [ids]
    return sorted({id_ for id_ in ends if id_ is not None})


def _default_sampling(generation: dict[str, Any], folder: Path) -> Sampling:
    given = {key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None}
    given["temperature"] = given.get("temperature", 1.0) if generation.get("do_sample") else 0.0
    try:
        return msgspec.convert(given, Sampling)
    except msgspec.ValidationError as error:
        raise StartupError(f"The generation config in {folder} is not valid: {error}") from None
