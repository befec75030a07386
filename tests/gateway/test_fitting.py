from hypothesis import given
from hypothesis import strategies as st

from briskgate.chat.messages import Chat, Message
from briskgate.chat.turns import split_turns, turn_starts
from briskgate.gateway.prompt.fitting import Fitter

CONTEXT = 400


def encode(chat, limit=None):
    """Framing differs by role, so the fitter's estimates are never exact."""
    return [0] * (2 + sum(len(m.content) + len(m.role) for m in chat.system + chat.messages))


@given(
    system=st.integers(0, 40),
    turns=st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=4), min_size=1, max_size=30),
    budget=st.integers(20, CONTEXT - 1),
)
def test_what_is_kept_is_the_system_prompt_and_whole_newest_turns(system, turns, budget):
    head = [Message.of("system", "s" * system)] if system else []
    chat = [
        [Message.of("assistant" if at else "user", "x" * size) for at, size in enumerate(turn)]
        for turn in turns
    ]

    def tail(first):
        return Chat([message for turn in chat[first:] for message in turn], head)

    ids, dropped = Fitter(encode, len, CONTEXT).fit(tail(0), budget, may_drop=True)
    assert ids == encode(tail(dropped))
    assert len(ids) <= budget or dropped == len(chat) - 1
    assert dropped == 0 or len(encode(tail(0))) > budget


def test_the_turn_before_is_kept_whenever_it_fits():
    chat = [Message.of(role, "x" * 80) for _ in range(3) for role in ("user", "assistant")]
    fitter = Fitter(encode, len, CONTEXT)
    assert fitter.fit(Chat([*chat, Message.of("user", "?")]), 220, may_drop=True)[1] == 2


def test_a_turn_starts_at_the_system_messages_just_before_its_question():
    roles = ["assistant", "user", "assistant", "tool", "system", "system", "user", "user", "system"]
    assert turn_starts(roles) == [1, 4, 7]
    turns = split_turns([Message.of(role, "") for role in roles])
    assert list(map(len, turns)) == [4, 3, 2]
