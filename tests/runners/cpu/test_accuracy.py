from pathlib import Path

import pytest

from benchmarks.accuracy import measure

PROSE = (Path(__file__).parents[3] / "benchmarks" / "prose.txt").read_text()


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_stay_close_to_float32(model, cache_dir):
    accuracy = measure(model, PROSE, cache_dir)
    assert accuracy.tokens == 512
    assert 0 < accuracy.mean_kl <= 0.005
    assert accuracy.same_top_token >= 0.96
