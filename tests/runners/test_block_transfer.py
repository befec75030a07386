import numpy as np
import pytest

from briskgate.engine.batch import Batch, Span
from tests.support.families import write_family
from tests.support.tiny_models import last_state, load_runner, random_tokens


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gemma4 small", {}),
        ("gemma4 experts", {}),
        ("llama", {"quantization": "none"}),
        ("llama", {"quantization": "none", "dtype": "bfloat16"}),
    ],
)
def test_blocks_moved_to_another_runner_give_the_same_logits(tmp_path, cache_dir, name, options):
    model = write_family(tmp_path, name)
    tokens = random_tokens(35)
    one, other = (load_runner(model, cache_dir, **options) for _ in range(2))
    one.forward(Batch([Span(tokens[:32], 0, [3, 1], 0), Span(tokens[:1], 0, [0], 1)]))
    for block, contents in zip((4, 7), one.read_blocks([3, 1]), strict=True):
        assert len(contents) == one.facts.kv_bytes // one.facts.kv_blocks
        other.write_block(block, memoryview(contents))
    expected = one.forward(Batch([Span(tokens[32:], 32, [3, 1, 2], 1)]))
    assert np.array_equal(other.forward(Batch([Span(tokens[32:], 32, [4, 7, 0], 1)])), expected)


def test_a_snapshot_keeps_nothing_of_what_its_blocks_held_before(tmp_path, cache_dir):
    runner = load_runner(write_family(tmp_path, "qwen3_5"), cache_dir)
    own, snapshot = (last_state(runner, index) for index in range(2))
    stored = []
    for filler in b"ab":
        for block in snapshot:
            runner.write_block(block, memoryview(bytes([filler]) * len(runner.read_blocks([0])[0])))
        runner.forward(Batch([Span(random_tokens(16), 0, [0], 0, own, {16: snapshot})]))
        stored.append(runner.read_blocks(snapshot))
    assert stored[0] == stored[1]
