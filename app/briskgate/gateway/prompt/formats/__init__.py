"""Chat formats whose replies are sections between control tokens: one file for each."""

from collections.abc import Collection

from briskgate.gateway.prompt.formats.chat_format import ChatFormat
from briskgate.gateway.prompt.formats.gemma4 import Gemma4
from briskgate.gateway.prompt.formats.harmony import Harmony
from briskgate.gateway.prompt.jinja import JinjaTemplate

FORMATS: list[ChatFormat] = [Gemma4(), Harmony()]


def find_format(template: JinjaTemplate, added_tokens: Collection[str]) -> ChatFormat | None:
    """The one whose control tokens the tokenizer has, and whose turns the template writes."""
    question = {"role": "user", "content": "Hello"}
    probe = template.try_out([question, {"role": "assistant", "content": "probe_text"}, question])
    for each in FORMATS:
        has_tokens = all(token in added_tokens for token in (*each.markers, *each.ends))
        if has_tokens and each.turn_pattern("probe_text").search(probe):
            return each
    return None
