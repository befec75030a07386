"""Records as tokens. The gateway's own template and tokenizer make them, so that a model is
trained and judged on exactly the prompts that it will be served."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.chat.messages import Chat
from briskgate.corpus.record import Record
from briskgate.engine.blocks import common_length
from briskgate.errors import InvalidRequestError, StartupError
from briskgate.gateway.prompt.model_text import read_end_tokens, read_text_files
from briskgate.model_files import read_json
from briskgate.progress import say
from briskgate.protocol import Source
from briskgate.runners.context import stated_context

LONGEST = 4096  # tokens


class Example(NamedTuple):
    tokens: list[int]
    scored: list[int]  # the positions of the tokens to predict; never 0

    @property
    def whole(self) -> "Example":
        return Example(self.tokens, list(range(1, len(self.tokens))))


class Encoder:
    def __init__(self, source: Source, longest: int = LONGEST) -> None:
        self.tokenizer, self.template = read_text_files(source)
        config = read_json(Path(source.folder, "config.json"))
        self.longest = min(longest, stated_context(config.get("text_config") or config))
        self._ends = read_end_tokens(Path(source.folder), self.tokenizer, self.template)

    def encode(self, record: Record, *, with_ends: bool = True) -> list[Example] | None:
        """None if it is too long. One example holds all of a chat's answers, unless the template
        writes a turn differently once it is history. A chat with no answer gives its prompt."""
        try:
            turns = [self._turn(record, index, with_ends) for index in record.answers]
            turns = turns or [self._unanswered(record)]
        except InvalidRequestError as error:
            raise StartupError(
                f"The record on line {record.line} cannot be used. {error}"
            ) from None
        examples: list[Example] = []
        for turn in turns:
            if turn is None or len(turn.tokens) > self.longest:
                return None
            if examples and turn.tokens[: len(examples[-1].tokens)] == examples[-1].tokens:
                turn = Example(turn.tokens, examples.pop().scored + turn.scored)
            examples.append(turn)
        return [example for example in examples if example.scored]

    def encode_all(
        self, records: list[Record], name: str, *, with_ends: bool = True
    ) -> list[Example]:
        encoded = [self.encode(record, with_ends=with_ends) for record in records]
        too_long = [r for r, examples in zip(records, encoded, strict=True) if examples is None]
        tell_of_the_too_long(too_long, len(records), name, self.longest)
        return [example for examples in encoded for example in examples or ()]

    def scored_bytes(self, example: Example) -> int:
        return sum(len(self.tokenizer.pieces.text(example.tokens[at])) for at in example.scored)

    def _unanswered(self, record: Record) -> Example | None:
        if record.text:
            tokens = self._tokens(self.tokenizer.escape(record.text), is_plain=True)
        else:
            text = self.template.render(record.until(len(record.messages)))
            tokens = self._tokens(text, is_plain=self.template.is_plain)
        return None if tokens is None else Example(tokens, []).whole

    def _turn(self, record: Record, index: int, with_end: bool) -> Example | None:
        prompt = self.template.render(record.until(index))
        text = prompt + self._answer(prompt, record.until(index + 1))
        asked, tokens = (self._tokens(t, is_plain=self.template.is_plain) for t in (prompt, text))
        if asked is None or tokens is None:
            return None
        start = max(1, common_length(asked, tokens))
        end = next((at for at in range(start, len(tokens)) if tokens[at] in self._ends), None)
        if end is None:
            end, tokens = len(tokens), tokens + self._ends[:1]
        tokens = tokens[: end + with_end]
        return Example(tokens, list(range(start, len(tokens))))

    def _answer(self, prompt: str, chat: Chat) -> str:
        """What follows the prompt when the chat's last message is the reply."""
        whole = self.template.render(replace(chat, opens_reply=False))
        reply = chat.messages[-1]
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        if reply.calls:
            raise InvalidRequestError("This template does not show how a reply spells a tool call.")
        return self.tokenizer.escape(reply.content)

    def _tokens(self, text: str, *, is_plain: bool) -> list[int] | None:
        return self.tokenizer.encode(text, add_special_tokens=is_plain, limit=self.longest)


def tell_of_the_too_long(records: list[Record], total: int, name: str, longest: int) -> None:
    if len(records) == total:
        raise StartupError(f"Every record of {name} is longer than {longest} tokens.")
    if records:
        lines = sorted(record.line for record in records)
        shown = ", ".join(map(str, lines[:10])) + ", ..." * (len(lines) > 10)
        say(f"Leaving out {len(lines)} of {name}, as longer than {longest} tokens: line {shown}")
