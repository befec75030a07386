import pytest

from benchmarks.local import load_local
from briskgate.settings.schema import DEFAULT_MODEL
from tests.support import accuracy
from tests.support.real_model import require_default_model

NF4_KL = 0.17  # of bitsandbytes' 4-bit form, on SmolLM2-135M


@pytest.mark.slow
@pytest.mark.parametrize("model", [DEFAULT_MODEL, "distilbert/distilgpt2"])
def test_real_models_stay_close_to_float32_in_a_fraction_of_its_bytes(model, cache_dir):
    if model == DEFAULT_MODEL:
        require_default_model()
    reference = accuracy.reference(model, accuracy.PROSE.read_text())
    eight, four = (load_local(model, cache_dir, quantization=q) for q in ("auto", "4bit"))
    assert len(reference.tokens) == 512

    kl, same_top_token = accuracy.measure(eight, reference)
    assert 0 < kl <= 0.005
    assert same_top_token >= 0.96
    assert kl < accuracy.measure(four, reference)[0] < NF4_KL * 0.6

    assert (eight.facts.quantization, four.facts.quantization) == ("8bit", "4bit")
    sizes = [sum(array.nbytes for array in each.weights.values()) for each in (four, eight)]
    assert sizes[0] <= 0.75 * sizes[1]
    assert four.facts.weight_types["int4"] > 0.3 * four.facts.weight_bytes
