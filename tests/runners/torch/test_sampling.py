"""Sampling on the device, run on CPU tensors, against the host's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from briskgate.protocol import Generate, Grammar, Sampling
from briskgate.runners.constraint import Grammars
from briskgate.runners.sampling import NonFiniteLogitsError, Sampler
from briskgate.runners.torch.sampling import draw_batch
from tests.support.stepping import generate, new_worker
from tests.support.tiny_models import load_runner, random_tokens, write_model

SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, -1, 1, 5, 60_000]),
    top_p=st.sampled_from([1.0, 0.9, 0.3]),
    min_p=st.sampled_from([0.0, 0.1, 1.0]),
    presence_penalty=st.sampled_from([0.0, 1.5]),
    frequency_penalty=st.sampled_from([0.0, -0.4]),
    repetition_penalty=st.sampled_from([1.0, 1.7]),
    logit_bias=st.sampled_from([{}, {3: 4.0, 9: -100.0}]),
    min_tokens=st.sampled_from([0, 3]),
    logprobs=st.sampled_from([None, 0, 4]),
)


def sampler(sampling, seed=0):
    fields = {"prompt": [1, 2, 3], "end_tokens": [3, 4], "seed": seed}
    return Sampler(Generate(id=0, max_tokens=9, sampling=sampling, **fields))


@given(samplings=st.lists(SAMPLINGS, min_size=1, max_size=6), seed=st.integers(0, 999))
def test_any_mix_of_settings_in_one_batch_gives_the_hosts_tokens(samplings, seed):
    on_host, on_device = ([sampler(each, seed) for each in samplings] for _ in range(2))
    steps = np.random.default_rng(seed).standard_normal((6, len(samplings), 50), np.float32) * 2
    for padded in steps:
        logits = padded[:, :40]
        drawn = draw_batch(torch.from_numpy(padded)[:, :40], on_device)
        for row, each in enumerate(drawn):
            token, logprobs = on_host[row].choose(logits[row])
            assert on_device[row].choose(each._replace(fetch_logits=pytest.fail))[0] == token
            assert (each.logprobs is None) == (logprobs is None)
            if logprobs:
                assert each.logprobs.chosen == pytest.approx(logprobs.chosen, abs=1e-5)
                assert dict(each.logprobs.top) == pytest.approx(dict(logprobs.top), abs=1e-5)


@pytest.mark.parametrize("point", [0.0, 1 - 2**-53])
def test_a_barred_token_is_never_drawn_even_at_the_edges(point, monkeypatch):
    monkeypatch.setattr(Sampler, "point", point)
    logits = torch.tensor([[-np.inf, 0, 0, -np.inf]])
    assert draw_batch(logits, [sampler(Sampling(temperature=1))])[0].token == (2 if point else 1)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_fails_alone(bad):
    samplers = [sampler(Sampling(temperature=1, top_p=0.5, logprobs=1)) for _ in range(2)]
    drawn = draw_batch(torch.tensor([[0, bad, 1], [0, 50, 1]]), samplers)
    with pytest.raises(NonFiniteLogitsError):
        samplers[0].choose(drawn[0])
    assert samplers[1].choose(drawn[1])[0] == 1


def test_a_worker_gives_the_same_replies_and_no_logits_cross(tmp_path, cache_dir, monkeypatch):
    runner = load_runner(write_model(tmp_path), cache_dir, quantization="none")
    grammars = Grammars(tmp_path)
    lark = "start: /[a-f]{8}/"
    grammars.compiled[""][lark] = grammars.compile(lark)
    common = {"seed": 3, "max_tokens": 12, "sampling": Sampling(temperature=1, top_k=9)}
    jobs = [
        (0, {"prompt": random_tokens(70), **common}),
        (1, {"prompt": [9], "grammar": Grammar(lark), **common}),
    ]
    expected = generate(new_worker(runner, 24, 8, grammars), *jobs)
    assert list(map(len, expected[0])) == [12, 8]
    runner.samples_on_device = True
    monkeypatch.setattr(torch.Tensor, "cpu", pytest.fail)
    assert generate(new_worker(runner, 24, 8, grammars), *jobs) == expected
