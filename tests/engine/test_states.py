"""Where a model with a recurrent state resumes. `Engine` checks every state that is read."""

import pytest

from briskgate.engine.sequence import Draft
from briskgate.engine.states import return_points
from tests.support.engine import BLOCK, Engine

END = 2
STATE_BLOCKS = 10  # so that regular snapshots come only after 160 tokens
SYSTEM = [*range(100, 121), END]
OPENING = [3, 4]
THINK = 5


def message(first, length=13):
    return [*range(first, first + length), END]


@pytest.fixture
def engine():
    return Engine(blocks=400, step_tokens=32, state_blocks=STATE_BLOCKS)


def add(engine, prompt, reply_length=1, tool_steps=0, **fields):
    points = return_points(prompt, [END], BLOCK, tool_steps)
    return engine.add(prompt, reply_length, snapshot_points=points, **fields)


def ask(engine, prompt, reply_length=1, **fields):
    sequence = add(engine, prompt, reply_length, **fields)
    engine.finish()
    return sequence


def whole_blocks(tokens):
    return len(tokens) // BLOCK * BLOCK


def test_a_new_chat_resumes_after_the_system_prompt(engine):
    ask(engine, SYSTEM + message(200) + message(220) + message(240) + OPENING)
    assert ask(engine, SYSTEM + message(300) + OPENING).cached_tokens == whole_blocks(SYSTEM)


def test_a_next_turn_resumes_at_the_end_of_the_reply(engine):
    first = ask(engine, SYSTEM + message(200) + OPENING, reply_length=30)
    second = ask(engine, [*first.tokens, END, *message(300), *OPENING])
    assert second.cached_tokens == whole_blocks(first.tokens[:-1])


def test_a_dropped_thought_costs_only_its_turn(engine):
    question = SYSTEM + message(200, 14)
    ask(engine, [*question, *OPENING, THINK, THINK], reply_length=30)
    second = ask(engine, question + OPENING + message(400) + message(300) + OPENING)
    assert second.cached_tokens == whole_blocks(question)


def test_a_regenerated_reply_and_an_edited_message_reuse_all_before_them(engine):
    history = SYSTEM + message(200) + message(220)
    question = history + message(240)
    ask(engine, question + OPENING, reply_length=30)
    assert ask(engine, question + OPENING, reply_length=30).cached_tokens == whole_blocks(question)
    assert ask(engine, history + message(300) + OPENING).cached_tokens == whole_blocks(history)


def test_a_long_tool_loop_evicts_neither_the_system_prompts_snapshot_nor_the_questions(engine):
    question = SYSTEM + message(200)
    prompt = question
    for step in range(25):
        reply = ask(engine, prompt + OPENING, reply_length=6, tool_steps=step).tokens
        prompt = [*reply, END, *message(300 + step)]
    assert ask(engine, question + OPENING + message(400)).cached_tokens == whole_blocks(question)
    assert ask(engine, SYSTEM + message(500)).cached_tokens == whole_blocks(SYSTEM)


def test_where_two_prompts_have_parted_a_third_resumes(engine):
    document = list(range(500, 541))
    cached = [ask(engine, document + message(first, 30)).cached_tokens for first in (10, 50, 90)]
    assert cached == [0, 0, 40]


def test_prompts_that_arrive_together_read_what_they_share_once(engine):
    document = list(range(500, 601))
    sequences = [add(engine, document + message(first, 30)) for first in (10, 50, 90)]
    engine.finish()
    assert [each.cached_tokens for each in sequences] == [0, 100, 100]


def test_a_long_text_has_regular_snapshots(engine):
    text = list(range(500, 900))
    ask(engine, text)
    assert ask(engine, [*text[:350], 7]).cached_tokens == 320


def test_a_long_reply_leaves_one_snapshot_and_evicts_nothing():
    engine = Engine(blocks=100, step_tokens=32, state_blocks=STATE_BLOCKS)
    ask(engine, SYSTEM + OPENING)
    ask(engine, message(200), reply_length=100)
    assert ask(engine, SYSTEM + message(300)).cached_tokens == whole_blocks(SYSTEM)


def test_scopes_share_no_snapshot_past_the_public_blocks(engine):
    prompt = SYSTEM + message(200) + OPENING
    fields = {"public_blocks": len(SYSTEM) // BLOCK}
    cached = [ask(engine, prompt, scope=scope, **fields).cached_tokens for scope in "aba"]
    assert cached == [0, whole_blocks(SYSTEM), 36]


def test_guesses_take_at_most_a_share_of_the_cache():
    def make_drafts(rooms, rows):
        return dict.fromkeys(rooms, Draft([9] * rows))

    engine = Engine(blocks=120, step_tokens=32, state_blocks=STATE_BLOCKS, make_drafts=make_drafts)
    engine.add([7], reply_length=20)
    assert [engine.step(), engine.step()] == [[1], [4]]
