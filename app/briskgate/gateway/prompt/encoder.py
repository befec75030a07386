"""Turns requests into what one loaded model takes: tokens, sampling and a grammar."""

import json
import logging
import math
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message
from briskgate.chat.reading import text_refusal
from briskgate.engine.blocks import common_length
from briskgate.errors import InvalidRequestError, StartupError
from briskgate.gateway.offload import is_large, on_thread
from briskgate.gateway.prompt.fitting import Fitter
from briskgate.gateway.prompt.formats.outlining import Outliner
from briskgate.gateway.prompt.model_text import (
    read_default_sampling,
    read_end_tokens,
    read_suppressed_tokens,
    read_text_files,
)
from briskgate.gateway.prompt.structure.grammar import Structure, build_structure
from briskgate.gateway.prompt.thoughts import ThoughtStart
from briskgate.gateway.prompt.tokenizer import CHARACTERS_PER_TOKEN
from briskgate.gateway.request import Effort, Prompt, Request, guess_tokens
from briskgate.hashing import digest, package_digest
from briskgate.protocol import ModelFacts, Outline, Sampling, Source, Thinking
from briskgate.settings import ModelEntry

log = logging.getLogger(__name__)

TEXT_CODE = (  # beside the runner, all that decides a reply
    *("chat", "engine/outline.py", "gateway/events.py", "gateway/output", "gateway/prompt"),
    *(f"gateway/models/local/{name}.py" for name in ("decoding", "sequences", "triage")),
    *(f"runners/{name}.py" for name in ("constraint", "sampling", "sections", "thinking")),
)
UNLIMITED = 2**40
END_TOKENS = 32  # of a prompt: enough to hold a thought's marker or a heading
INLINE_TOKENS = 1000  # more are tokenized on a thread, so that other streams keep flowing


class EncodedPrompt(NamedTuple):
    ids: list[int]
    echo: str
    is_blank: bool  # it has only control tokens
    dropped_turns: int
    thought: ThoughtStart | None  # where its reply starts
    section: str | None  # the same, for a reply that has an outline


class Encoder:
    def __init__(self, entry: ModelEntry, source: Source, facts: ModelFacts) -> None:
        folder = Path(source.folder)
        self.facts = facts
        self.tokenizer, self.template = read_text_files(source, entry.chat_template)
        ends = read_end_tokens(folder, self.tokenizer, self.template)
        self.end_tokens = list(filter(self._has_token, ends))
        self._outliner = None
        if format_ := self.template.format:
            self._outliner = Outliner(format_, self.tokens_of, self.tokenizer.added_tokens)
        self._name = entry.served_name
        self._variables = entry.chat_template_kwargs
        self._speculates = entry.speculation and facts.batch_invariant
        self._defaults = read_default_sampling(folder)
        self._suppressed = list(filter(self._has_token, read_suppressed_tokens(folder)))
        self._fitter = Fitter(self._encode_chat, self._count, facts.context)
        self._has_warned_of_tools = False
        self.fingerprint = digest(
            facts.fingerprint,
            facts.context,
            self.tokenizer.fingerprint,
            self.template.source,
            self.template.tool_source,
            json.dumps(self._variables),
            entry.tool_triage,
            self._defaults,
            self._suppressed,
            self.end_tokens,
            package_digest(*TEXT_CODE),
        )
        if self.template.is_plain:
            log.warning(
                "%s has no chat template, so chats use plain User:/Assistant: turns", self._name
            )
        system = entry.system_prompt
        self.system_tokens = self._encode_system_prompt(system) if system else []

    def structure(self, request: Request) -> Structure | None:
        if request.output.callable and not (self.template.has_tools or self._has_warned_of_tools):
            log.warning(
                "The template of %s has no known tool calls, so tools use a plain format",
                self._name,
            )
            self._has_warned_of_tools = True
        if (
            request.output.has_format
            and request.chat
            and self.template.continues_answer(request.chat)
        ):
            raise InvalidRequestError(
                "continue_final_message: a format holds a reply from its start, so it cannot "
                "continue an answer that has begun.",
                param="continue_final_message",
            )
        syntax = self.template.call_syntax
        format_ = self.template.format
        heading = format_.answer_opening if format_ and request.chat else None
        return build_structure(request.output, request.tools, syntax, self.tokenizer, heading)

    def sampling(self, request: Request) -> Sampling:
        sampling = request.sampling.over(self._defaults)
        self._check_tokens(list(sampling.logit_bias), "logit_bias")
        barred = dict.fromkeys(self._suppressed, -math.inf)
        return replace(sampling, logit_bias=sampling.logit_bias | barred)

    def thinking(
        self, request: Request, start: ThoughtStart | None, due: float | None
    ) -> Thinking | None:
        """None if there is no thought, or nothing for a worker to do about it."""
        thoughts = self.template.thoughts
        budget = self._thought_budget(request)
        has_grammar = request.output.has_format or request.output.callable
        if not (
            start and (syntax := thoughts.syntax) and (budget is not None or due or has_grammar)
        ):
            return None

        # Behind the closing, the gap is tokenized as it would be in a reply.
        ending = self.tokens_of(syntax.lead + syntax.closing)
        whole = self.tokens_of(syntax.lead + syntax.closing + syntax.gap)
        shared = common_length(ending, whole)
        return Thinking(
            opening=syntax.opening,
            closing=syntax.closing,
            is_open=start != "possible",
            opening_token=self.tokenizer.added_tokens.get(syntax.opening),
            ending=ending,
            gap=whole[shared:] if shared == len(ending) else self.tokens_of(syntax.gap),
            budget=budget,
            due=due,
        )

    def outline(self, request: Request, section: str | None, due: float | None) -> Outline | None:
        """None unless the model has a format, and the request is a chat."""
        if not (self._outliner and section):
            return None
        return self._outliner.outline(request.output, section, self._thought_budget(request), due)

    def tokens_of(self, syntax: str) -> list[int]:
        """For our own text, in which a control token is one."""
        return self.tokenizer.encode(syntax, add_special_tokens=False, limit=len(syntax)) or []

    def with_template_stops(self, request: Request) -> Request:
        """A model without a template of its own has no end token for a turn, so text ends it."""
        if not (self.template.stops and request.chat):
            return request
        sequences = request.stop.sequences + self.template.stops
        return replace(request, stop=replace(request.stop, sequences=sequences))

    async def encode(self, request: Request, budget: int) -> list[EncodedPrompt]:
        """Each result leaves room in the context for at least one token of reply."""

        def encode_one(prompt: Prompt) -> EncodedPrompt:
            if isinstance(prompt, Chat):
                if refusal := text_refusal(prompt.system + prompt.messages, "messages"):
                    raise refusal
                prompt = self._with_variables(prompt, request.reasoning_effort)
            ids, dropped = self._encode(prompt, budget, may_drop=request.truncate)
            echo = ""
            if request.echo:
                echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(ids)
            thought = None
            section = None
            if isinstance(prompt, Chat) and (self.template.thoughts.syntax or self._outliner):
                end = self.tokenizer.decode(ids[-END_TOKENS:])
                thought = self.template.thought_start(prompt, end)
                section = self._outliner.first_section(prompt, end) if self._outliner else None
            is_blank = not any(map(self.tokenizer.pieces.text, ids))
            return EncodedPrompt(ids, echo, is_blank, dropped, thought, section)

        if is_large() or request.guess_prompt_tokens() > INLINE_TOKENS:
            return await on_thread(lambda: list(map(encode_one, request.prompts)))
        return list(map(encode_one, request.prompts))

    def may_think(self, request: Request) -> bool:
        """By its variables, and whatever its messages say."""
        variables = request.chat.variables if request.chat else None
        brief = Chat([Message.of("user", "Hello")], variables=variables)
        brief = self._with_variables(brief, request.reasoning_effort)
        return self.template.thought_start(brief, self.template.render(brief)) is not None

    def count(self, request: Request) -> int:
        """The tokens of its chat, whether or not they fit the context."""
        chat = self._with_variables(request.chat or Chat([]), request.reasoning_effort)
        return len(self._encode_chat(chat, UNLIMITED) or ())

    async def encode_prediction(self, request: Request) -> list[int]:
        """As much of it as a reply could hold, or nothing if the workers do not guess."""
        text = request.prediction
        if not (text and self._speculates):
            return []
        context = self.facts.context

        def encode() -> list[int]:
            start = self.tokenizer.escape(text[: context * CHARACTERS_PER_TOKEN])
            ids = self.tokenizer.encode(start, add_special_tokens=False, limit=len(start)) or []
            return list(filter(self._has_token, ids[:context]))

        is_long = is_large() or guess_tokens(text) > INLINE_TOKENS
        return await on_thread(encode) if is_long else encode()

    def _thought_budget(self, request: Request) -> int | None:
        for_effort = self.template.thoughts.budget_for(request.reasoning_effort)
        budgets = (request.stop.reasoning_tokens, for_effort)
        return min((each for each in budgets if each is not None), default=None)

    def _with_variables(self, chat: Chat, effort: Effort | None = None) -> Chat:
        """The request's own win over those for its effort, which win over the model's."""
        if not (variables := self._variables | self.template.thoughts.variables_for(effort)):
            return chat
        return replace(chat, variables=json.dumps(variables | json.loads(chat.variables or "{}")))

    def _encode(self, prompt: Prompt, budget: int, *, may_drop: bool) -> tuple[list[int], int]:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        context = self.facts.context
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
            self.tokenizer.escape(text), add_special_tokens=False, limit=context
        )
        return context if ids is None else len(ids)

    def _encode_system_prompt(self, text: str) -> list[int]:
        """The tokens that every chat starts with, whatever its user says."""
        system = [Message.of("system", text)]
        questions = (Message.of("user", question) for question in ("a", "?"))
        chats = [self._with_variables(Chat([question], system)) for question in questions]
        try:
            one, other = (self._encode(c, self.facts.context, may_drop=False)[0] for c in chats)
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
