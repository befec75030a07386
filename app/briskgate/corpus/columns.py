"""What people call the parts of an exchange, as a table's columns or a JSON object's keys."""

from collections.abc import Sequence

from briskgate.chat.messages import Message
from briskgate.corpus.record import BadRecordError, Record

NAMES = {  # by role, the most telling first
    "system": ("system", "system prompt", "system message"),
    "user": ("prompt", "question", "instruction", "query", "input", "text", "user"),
    "assistant": ("response", "answer", "completion", "output", "assistant", "reply", "label"),
}
LABELS = ("intent", "label", "category", "class", "topic")  # of a question, in place of a response
MORE_OF_THE_PROMPT = ("context", "input")  # as in Dolly and Alpaca


def tidy(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", " ").split()).casefold()


class Columns:
    def __init__(self, header: Sequence[str], *, is_labelled: bool = False) -> None:
        names = list(map(tidy, header))
        self._places = dict[str, list[int]]()
        for role, spellings in NAMES.items():
            labels = LABELS if is_labelled and role == "assistant" else ()
            found = [each for each in (*labels, *spellings) if each in names][:1]
            found += [n for n in MORE_OF_THE_PROMPT if found and role == "user" and n in names]
            self._places[role] = [names.index(each) for each in dict.fromkeys(found)]
        self.used = [index for indexes in self._places.values() for index in indexes]
        self.repeated = [names[i] for i in self.used if names.count(names[i]) > 1]
        self.has_prompt, self.has_response = (bool(self._places[r]) for r in ("user", "assistant"))
        self._ignored = [name for i, name in enumerate(header) if i not in self.used]

    def to_record(self, line: int, cells: Sequence[str], earlier: Sequence[Message] = ()) -> Record:
        messages: list[Message] = []
        for role in ("system", "user", "assistant"):
            parts = [cells[i] for i in self._places[role] if i < len(cells) and cells[i].strip()]
            messages += earlier if role == "user" else ()
            if parts:
                messages.append(Message.of(role, "\n\n".join(parts)))
            elif role == "user":
                raise BadRecordError(line, "the prompt is empty")
        return Record(line, messages, ignored=self._ignored)
