"""These need a GPU, and skip without one, in CI too."""

import numpy as np
import pytest
import torch

from briskgate.engine.batch import Batch, Span
from briskgate.protocol import Sampling
from briskgate.runners.torch import paged
from tests.support.stepping import generate, new_worker
from tests.support.tiny_models import (
    all_logits,
    load_runner,
    random_tokens,
    reference_logits,
    write_model,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_mps = pytest.mark.skipif(
    not torch.backends.mps.is_available(), reason="there is no MPS device"
)
pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture
def model(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    return write_model(tmp_path, "mistral", dtype=torch.float16, sliding_window=11, **sizes)


@pytest.mark.parametrize(
    ("device", "quantization", "weight_type"),
    [
        pytest.param("cuda", "auto", "float16", marks=needs_cuda),
        pytest.param("cuda:0", "8bit", "int8", marks=needs_cuda),
        pytest.param("cuda", "4bit", "nf4", marks=needs_cuda),
        pytest.param("mps", "auto", "float16", marks=needs_mps),
    ],
)
def test_a_gpu_follows_stock_transformers(model, cache_dir, device, quantization, weight_type):
    runner, tokens = (
        load_runner(model, cache_dir, device=device, quantization=quantization),
        random_tokens(60),
    )
    assert {weight.device.type for weight in runner.model.parameters()} == {device.split(":")[0]}
    assert (runner.facts.dtype, runner.facts.batching) == ("float16", True)
    assert weight_type in runner.facts.weight_types
    expected = reference_logits(model, tokens)
    assert np.std(all_logits(runner, tokens) - expected) / expected.std() < 0.1


@needs_cuda
def test_a_decode_step_syncs_only_for_its_logits(model, cache_dir, monkeypatch):
    def forward_without_syncs(self, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return forward(self, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    runner, forward = load_runner(model, cache_dir, device="cuda"), paged.PagedModel.forward
    monkeypatch.setattr(paged.PagedModel, "forward", forward_without_syncs)
    assert len(runner.forward(Batch([Span([5], 0, [n], 1) for n in range(8)]))) == 8


@needs_cuda
def test_tokens_drawn_on_the_gpu_are_those_of_the_host(model, cache_dir):
    runner = load_runner(model, cache_dir, device="cuda")
    sampling = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1)
    job = {"prompt": random_tokens(20), "seed": 1, "max_tokens": 20, "sampling": sampling}
    assert runner.samples_on_device
    on_device = generate(new_worker(runner, 64, 8), (0, job))
    runner.samples_on_device = False
    assert generate(new_worker(runner, 64, 8), (0, job)) == on_device


@needs_cuda
def test_auto_serves_on_the_gpu(model, serve):
    server = serve("--model", model, "--device", "auto", "--workers", 2)
    devices = {worker["device"] for worker in server.workers()}
    assert len(devices) == min(2, torch.cuda.device_count())
    assert all(device.startswith("cuda:") for device in devices)
    assert server.chat("hi", max_tokens=4).is_success
