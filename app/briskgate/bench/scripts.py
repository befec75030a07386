"""What each simulated user says."""

import random
import re
from typing import NamedTuple

from briskgate.chat.messages import Json
from briskgate.chat.writing import tool_json
from briskgate.corpus.reader import SAMPLE, read_records
from briskgate.corpus.record import Record
from briskgate.gateway.request import guess_tokens


class Question(NamedTuple):
    messages: list[Json]  # added to the chat so far; the last is the user's
    answer_tokens: int | None = None  # about how long the record's own answer is
    fields: Json = {}  # noqa: RUF012  (never changed)


Script = list[Question]


def to_script(record: Record, system: str | None = None) -> Script:
    """The server's own replies stand in for the record's, as they would in a real chat."""
    if record.text:
        return [Question([*_system(system), {"role": "user", "content": record.text}])]
    script: Script = []
    fields = {"tools": list(map(tool_json, record.tools))} if record.tools else {}
    pending = [] if record.messages[0].role == "system" else _system(system)
    for index, message in enumerate(record.messages):
        if message.role in ("system", "user") or index in record.unwanted:
            pending.append({"role": message.role, "content": message.content})
        if message.role == "user" and index + 1 not in record.unwanted:
            is_answered = index + 1 in record.answers
            length = guess_tokens(record.messages[index + 1].text) if is_answered else None
            script.append(Question(pending, length, fields))
            pending = []
    return script or [Question(pending[:-1])]


def with_opening(script: Script, opening: str) -> Script:
    """Puts text before the user's first words."""
    *before, last = script[0].messages
    messages = [*before, last | {"content": opening + last["content"]}]
    return [script[0]._replace(messages=messages), *script[1:]]


class Filler:
    """Notes of any length, from the sample's words. They hold no phrase that a model could copy."""

    def __init__(self) -> None:
        texts = (message.content for each in read_records(SAMPLE) for message in each.messages)
        self._words = [word for text in texts for word in re.findall(r"\b[a-z]{2,7}\b", text)]

    def notes(self, words: int, chance: random.Random) -> str:
        return f"Notes: {' '.join(chance.choices(self._words, k=words))}.\n\n"


def _system(text: str | None) -> list[Json]:
    return [{"role": "system", "content": text}] if text else []
