"""Through the real engine, with batching, chunking and reuse, against stock transformers."""

import numpy as np
import pytest
import torch
import transformers

from briskgate.engine.batch import Batch, Span
from briskgate.protocol import Sampling
from briskgate.runners.torch import attention, layout, paged
from tests.support.stepping import generate, new_worker
from tests.support.tiny_models import load_runner, random_tokens, write_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

WINDOW = {"sliding_window": 11}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONGROPE = {
    "original_max_position_embeddings": 48,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "short_factor": [1.0] * 6,
        "long_factor": [5.0] * 6,
    },
}
BATCHED = {
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}},
    "mistral": WINDOW,
    "mixtral": WINDOW | EXPERTS,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gemma3_text": MIXED,
    "phi": {},
    "phi3": WINDOW,
    "olmo2": {},
    "starcoder2": WINDOW,
    "granite": {"attention_multiplier": 0.4, "logits_scaling": 0.5},
    "gpt_neox": {"rotary_pct": 0.5},
    "opt": {"ffn_dim": 100, "word_embed_proj_dim": 72},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
ONE_AT_A_TIME = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 11},
    "bloom": {},
    "mpt": {},
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 16, "intermediate_size_mlp": 64, "head_dim": 16},
    "gpt_oss": MIXED | EXPERTS,
    "phi3": LONGROPE,
}
SHARED = random_tokens(37, 1)
ARRIVALS = [
    (0, SHARED + random_tokens(6, 2)),
    (1, random_tokens(70, 3)),
    (9, [*SHARED, 7]),
    (9, [9]),
]


def assert_follows_stock(folder, runner):
    """Returns each prompt's cached tokens."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    sampling = Sampling(temperature=2, logprobs=5)
    jobs = [
        (at, {"prompt": p, "seed": 1, "max_tokens": 12, "sampling": sampling}) for at, p in ARRIVALS
    ]
    replies, cached = generate(new_worker(runner, 24, 8), *jobs)
    for (_, prompt), reply in zip(ARRIVALS, replies, strict=True):
        for n in (0, 1, 6, 11):
            with torch.no_grad():
                ids = torch.tensor([prompt + [token for token, _ in reply[:n]]])
                expected = stock(ids, use_cache=False).logits[0, -1].log_softmax(-1)
            top, found = zip(*reply[n][1].top, strict=True)
            np.testing.assert_allclose(found, expected[list(top)], atol=2e-4)
    return cached


@pytest.mark.parametrize("family", BATCHED)
def test_batched_with_prefix_reuse(family, tmp_path, cache_dir, caplog):
    write_model(tmp_path, family, **BATCHED[family])
    runner = load_runner(tmp_path, cache_dir, quantization="none")
    assert (runner.facts.runner, runner.facts.batching) == ("torch", True), caplog.text
    assert assert_follows_stock(tmp_path, runner)[2] >= 32


@pytest.mark.parametrize("family", ONE_AT_A_TIME)
def test_one_at_a_time_with_a_warning(family, tmp_path, cache_dir, caplog):
    folder = write_model(tmp_path, family, **ONE_AT_A_TIME[family])
    runner = load_runner(folder, cache_dir, quantization="none")
    assert not runner.facts.batching
    assert "one sequence at a time" in caplog.text
    assert "recomputed for every token" not in caplog.text
    assert assert_follows_stock(tmp_path, runner) == [0, 0, 0, 0]


def test_longrope_is_batched_within_its_original_length(tmp_path, cache_dir):
    write_model(tmp_path, "phi3", **LONGROPE)
    assert load_runner(tmp_path, cache_dir, max_context=48).facts.batching


def test_the_probe_catches_attention_that_would_be_wrong(tmp_path, cache_dir, caplog, monkeypatch):
    def forgetful(spans, device):
        right = lay_out(spans, device)
        return right._replace(positions=right.positions % 5)

    lay_out = paged.lay_out
    monkeypatch.setattr(paged, "lay_out", forgetful)
    runner = load_runner(write_model(tmp_path), cache_dir, quantization="none")
    assert "logits change when sequences are packed" in caplog.text
    assert_follows_stock(tmp_path, runner)


def test_decoding_sequences_share_attention_calls_and_one_sync(tmp_path, cache_dir, monkeypatch):
    runner = load_runner(write_model(tmp_path, "mistral", **WINDOW), cache_dir, quantization="none")
    batches, attend = [], attention._attend
    monkeypatch.setattr(
        attention, "_attend", lambda q, *rest: batches.append(len(q)) or attend(q, *rest)
    )
    runner.forward(Batch([Span(random_tokens(1 + n % 15), 0, [n], 0) for n in range(20)]))
    batches.clear()
    with torch.profiler.profile(acc_events=True) as profile:
        logits = runner.forward(Batch([Span([5], 1 + n % 15, [n], 1) for n in range(20)]))
    assert np.isfinite(logits).all()
    assert batches == [20, 20]  # one call for each layer
    reads_a_value = {"aten::item", "aten::_local_scalar_dense", "aten::nonzero", "aten::equal"}
    assert not reads_a_value & {event.name for event in profile.events()}


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_no_more_keys_are_copied_at_once_than_the_bound(family, tmp_path, cache_dir, monkeypatch):
    def watched(cached, slots):
        copied.append(0 if isinstance(slots, slice) else slots.numel())
        return read(cached, slots)

    runner = load_runner(
        write_model(tmp_path, family, **BATCHED[family]), cache_dir, quantization="none"
    )
    copied = []
    read = attention._read
    monkeypatch.setattr(attention, "_read", watched)
    monkeypatch.setattr(layout, "SHORTEST_BUCKET", 8)
    for module in (attention, layout):
        monkeypatch.setattr(module, "MOST_GATHERED", 16)
    assert_follows_stock(tmp_path, runner)
    assert (min(copied), max(copied)) == (0, 16)


def test_attention_gets_a_ready_mask_and_never_cudnn(tmp_path, cache_dir, monkeypatch):
    def watched(q, k, v, mask, **options):
        calls.append((torch.backends.cuda.cudnn_sdp_enabled(), mask.dtype, mask.stride(2) % 16))
        return attend(q, k, v, mask, **options)

    runner = load_runner(write_model(tmp_path), cache_dir, quantization="none")
    calls = []
    attend = attention.scaled_dot_product_attention
    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    runner.forward(Batch([Span(random_tokens(21), 0, [3, 1], 1)]))
    assert calls == [(False, torch.float32, 0)] * 2
