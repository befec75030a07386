from hypothesis import given, settings
from hypothesis import strategies as st

from briskgate.engine.blocks import BlockPool
from briskgate.engine.scheduler import SCORED_TOKENS, Scheduler
from briskgate.engine.sequence import Draft, Sequence
from briskgate.engine.states import STATES_HELD
from tests.support.engine import BLOCK, Engine, random_drafts


def test_streams_get_a_token_every_step_while_a_long_prompt_is_read():
    engine = Engine()
    engine.add([7, 8], reply_length=5)
    engine.add(range(100, 125))
    assert engine.finish() == [[2, 8], [1, 9], [1, 8], [1], [1]]


def test_a_time_limit_shortens_chunks_only_while_a_stream_is_waiting():
    engine = Engine()
    engine.add(range(100, 135))
    assert engine.step(tokens_in_time=4) == [10]
    engine.add([7], reply_length=2)
    assert [engine.step(tokens_in_time=4) for _ in range(3)] == [[9, 1], [1, 4], [10]]


def test_drafts_stop_while_a_prompt_is_read():
    engine = Engine(make_drafts=lambda rooms, _: dict.fromkeys(rooms, Draft([5, 5])))
    engine.add([0] * 3, reply_length=20)
    assert [engine.step(), engine.step()] == [[3], [3]]
    engine.add(range(100, 115))
    assert [engine.step() for _ in range(3)] == [[1, 9], [1, 6], [3]]


def test_a_right_alternative_gives_one_more_token_and_its_kv_is_reused():
    engine = Engine(make_drafts=lambda rooms, _: dict.fromkeys(rooms, Draft([0, 5, 5], {1: 0})))
    sequence = engine.add([0] * 5, reply_length=7)
    assert [engine.step(), engine.step(), len(sequence.tokens)] == [[5], [4, 1], 9]
    engine.finish()
    again = engine.add(sequence.tokens)
    engine.finish()
    assert again.cached_tokens == 11


def test_a_short_prompt_does_not_wait_behind_long_ones():
    engine = Engine()
    for _ in range(2):  # the second waits to share the first's blocks
        engine.add(range(100, 200))
    engine.step()
    engine.add([1, 2, 3])
    assert [engine.step(), engine.step()] == [[7, 3], [10]]


def test_short_prompts_cannot_starve_a_long_one():
    engine = Engine()
    long = engine.add(range(100, 200))
    for n in range(8):
        engine.add(range(300 + 10 * n, 309 + 10 * n))
        engine.step()
    assert long.computed == 8 * 5


def test_the_next_turn_computes_only_what_is_new():
    engine = Engine()
    first = engine.add(range(10, 17), reply_length=4)
    engine.finish()
    second = engine.add([*first.tokens, 50, 51])
    assert engine.finish() == [[3]]  # the reply's last token was chosen but never read
    assert second.cached_tokens == 10


def test_equal_prompts_that_arrive_together_are_computed_once():
    engine = Engine(step_tokens=100)
    sequences = [engine.add(range(21)) for _ in range(3)]
    assert engine.finish() == [[21], [1, 1]]
    assert [sequence.cached_tokens for sequence in sequences] == [0, 20, 20]


def test_no_more_than_max_batch_run():
    engine = Engine(max_batch=2)
    for token in range(3):
        engine.add([token], reply_length=2)
    assert engine.finish() == [[1, 1], [1, 1], [1], [1]]


def test_eviction_takes_the_ends_of_the_least_recently_used():
    engine, old, recent = Engine(blocks=7), range(12), range(20, 32)
    for prompt in (old, recent, range(40, 48)):
        engine.add(prompt)
        engine.finish()
    for prompt, cached in ((recent, 11), (old, 4)):
        sequence = engine.add(prompt)
        engine.finish()
        assert sequence.cached_tokens == cached


def test_scopes_share_only_the_public_prefix():
    engine = Engine()
    engine.add(range(6))
    engine.finish()
    for scope, cached in (("a", 6), ("b", 6), ("a", 19)):
        sequence = engine.add(range(20), scope=scope, public_blocks=1)
        engine.finish()
        assert sequence.cached_tokens == cached


def test_spare_work_runs_alone_in_short_steps_and_loses_nothing_by_giving_way():
    engine = Engine(step_tokens=20)
    engine.add(range(100, 117), is_spare=True)
    assert engine.step() == [5]
    engine.add([1, 2], reply_length=2)
    assert engine.finish() == [[2], [1], [5], [5], [2]]


def test_scopes_take_turns_and_priority_orders_a_scopes_own():
    engine = Engine(max_batch=1)
    arrivals = [("a", 0), ("a", 0), ("a", -1), ("b", 5), ("b", 5), ("c", 0)]
    sequences = [engine.add([1], 2, scope=scope, priority=rank) for scope, rank in arrivals]
    order = []
    while engine.final_lengths:
        engine.step()
        order += map(sequences.index, engine.scheduler.running)
    assert order == [2, 5, 3, 0, 4, 1]


@settings(max_examples=600)
@given(
    state_blocks=st.integers(0, 2),
    blocks=st.integers(8, 16) | st.integers(8, 60),
    step_tokens=st.integers(1, 20),
    actions=st.lists(
        st.one_of(
            st.tuples(
                st.integers(0, 14),
                st.lists(st.integers(0, 1), min_size=1, max_size=6),
                st.integers(1, 12),
                st.sampled_from(["a", "b"]),
                st.booleans(),
            ),
            st.sampled_from(["step", "steps", "cancel oldest", "cancel newest"]),
        ),
        min_size=10,
        max_size=50,
    ),
)
def test_any_mix_of_arrivals_and_cancels_finishes_and_frees_every_block(
    state_blocks, blocks, step_tokens, actions
):
    blocks += STATES_HELD * state_blocks
    make_drafts = random_drafts(len(actions))
    engine = Engine(blocks, step_tokens, make_drafts=make_drafts, state_blocks=state_blocks)
    for action in actions:
        if isinstance(action, tuple):
            shared, own, reply_length, scope, is_spare = action
            fields = {
                "scope": scope,
                "public_blocks": min(shared // BLOCK, 1),
                "is_spare": is_spare,
            }
            engine.add([1] * shared + own, 1 if is_spare else reply_length, **fields)
        elif action.startswith("step"):
            for _ in range(1 if action == "step" else 5):
                engine.step()
        elif engine.final_lengths:
            engine.remove(list(engine.final_lengths)[0 if "oldest" in action else -1])
    engine.finish()
    pool = engine.scheduler.pool
    assert pool.used == 0
    assert sorted(pool.allocate() for _ in range(blocks)) == list(range(blocks))


def test_a_scored_prompt_gets_each_positions_logits_once_and_few_at_a_time():
    scheduler = Scheduler(BlockPool(200, 16, reuse=True), step_tokens=1024, max_batch=4)
    tokens = list(range(700))
    sequences = [Sequence(n, list(tokens), unscored=range(699 if n else 0)) for n in range(3)]
    scored = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        scheduler.add(sequence)
    while not scheduler.is_idle:
        batch = scheduler.schedule()
        scheduler.commit()
        assert sum(span.outputs for span in batch.spans) <= SCORED_TOKENS + len(sequences)
        for sequence, positions in scheduler.scored.items():
            scored[sequence] += positions
        for sequence in scheduler.due:
            scheduler.remove(sequence)
    assert list(scored.values()) == [[], tokens[:-1], tokens[:-1]]
