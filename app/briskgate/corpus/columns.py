"""What people call the parts of an exchange, as a table's columns or a JSON object's keys."""

from collections.abc import Sequence

NAMES = {  # the most telling first
    "system": ("system", "system prompt", "system message"),
    "prompt": ("prompt", "question", "instruction", "input", "user", "query"),
    "response": ("response", "answer", "completion", "output", "assistant", "reply"),
}


def tidy(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", " ").split()).casefold()


def find_columns(header: Sequence[str]) -> dict[str, list[int]]:
    """For each part, where it is. An `input` beside an `instruction` continues it, as in Alpaca."""
    names = list(map(tidy, header))
    found = {}
    for part, spellings in NAMES.items():
        best = next((each for each in spellings if each in names), None)
        if names.count(best or "?") > 1:
            raise ValueError(f"two columns are called {best}")
        joined = [best, "input"] if best == "instruction" else [best]
        found[part] = [names.index(each) for each in joined if each in names]
    return found


def pick(columns: dict[str, list[int]], cells: Sequence[str]) -> list[str]:
    """The system prompt, the prompt and the response."""
    parts = ([cells[i].strip() for i in columns[part] if i < len(cells)] for part in NAMES)
    return ["\n\n".join(filter(None, part)) for part in parts]
