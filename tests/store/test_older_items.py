"""Messages that history format 2 kept with an upstream's own fields go back to it as they came."""

import json

import pytest

from briskgate.chat.messages import join_items
from briskgate.chat.writing import whole_message_json
from briskgate.gateway.history.older_items import read_older_item

SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
DETAILS = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "ZW5j"}]}
PARTS = [
    {"type": "text", "text": "What?", "cache_control": {"type": "ephemeral"}},
    {"type": "video_url", "video_url": {"url": "https://example.com/a.mp4"}},
]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (
            [{"role": "user", "parts": ["What?"], "written": {"content": PARTS, "mood": 1}}],
            {"role": "user", "content": PARTS, "mood": 1},
        ),
        ([{"role": "developer", "parts": ["S"]}], {"role": "developer", "content": "S"}),
        (
            [{"role": "assistant", "parts": [""], "written": {"refusal": "No."}}],
            {"role": "assistant", "content": "", "refusal": "No."},
        ),
        (
            [
                {"role": "assistant", "parts": [], "thought": "Hm", "written": DETAILS},
                {
                    "role": "assistant",
                    "parts": [],
                    "call": {"id": "c", **CALL["function"], "written": json.dumps(SIGNED)},
                },
            ],
            {"role": "assistant", "content": "", "reasoning_content": "Hm", **DETAILS}
            | {"tool_calls": [CALL | SIGNED]},
        ),
    ],
)
def test_an_older_item_is_read_whole(items, message):
    stored = [each | {"id": "i", "written": json.dumps(each.get("written", {}))} for each in items]
    (joined,) = join_items(read_older_item(json.dumps(each).encode()).message for each in stored)
    assert whole_message_json(joined) == message
