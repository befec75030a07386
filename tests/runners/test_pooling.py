"""Pooling models against transformers, on the kernels and on torch."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from benchmarks.local import DEFAULTS
from briskgate.errors import StartupError
from briskgate.protocol import Generate, Load, Sampling, Texts
from briskgate.runners.loader import load_pooling_runner, plan_model
from briskgate.runners.pooling.runner import Text
from briskgate.worker.pooling import PoolingWorker
from tests.support.encoders import VOCAB, write_encoder, write_modules

TEXTS = [
    Text(np.random.default_rng(length).integers(4, VOCAB, length).tolist(), [])
    for length in (1, 5, 16, 17, 64)
]
MEAN = ("Pooling", {"pooling_mode_mean_tokens": True})


@pytest.fixture
def load(tmp_path, cache_dir):
    def load(**settings):
        load = Load(model=str(tmp_path), cache_dir=str(cache_dir), **DEFAULTS | settings)
        planned = plan_model(load)
        return load_pooling_runner(load, planned.source, planned.plan)

    return load


@torch.no_grad()
def outputs(model, text):
    types = {"token_type_ids": torch.tensor([text.types])} if text.types else {}
    return model(torch.tensor([text.tokens]), **types)


def states(model, text):
    return outputs(model.base_model, text).last_hidden_state[0].numpy()


@pytest.mark.parametrize(
    ("family", "auto_class", "runner"),
    [
        ("bert", AutoModel, "cpu"),
        ("roberta", AutoModelForMaskedLM, "cpu"),
        ("xlm-roberta", AutoModel, "cpu"),
        ("distilbert", AutoModel, "cpu"),
        ("mpnet", AutoModelForMaskedLM, "torch"),
        ("llama", AutoModel, "torch"),
    ],
)
def test_vectors_are_those_of_transformers(load, tmp_path, family, auto_class, runner):
    model = write_encoder(tmp_path, family, auto_class)
    write_modules(tmp_path, MEAN)
    loaded = load(**{"activations": "int16"} if runner == "cpu" else {})
    assert loaded.facts.runner == runner
    expected = [states(model, text).mean(axis=0) for text in TEXTS]
    np.testing.assert_allclose(loaded.forward(TEXTS), expected, atol=2e-3)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
@pytest.mark.parametrize("settings", [{"activations": "int16"}, {"quantization": "none"}])
def test_a_rerankers_logits_are_those_of_transformers(load, tmp_path, family, settings):
    model = write_encoder(tmp_path, family, AutoModelForSequenceClassification, num_labels=1)
    pairs = TEXTS
    if family == "bert":
        pairs = [Text(ids, [int(at > 2) for at in range(len(ids))]) for ids, _ in TEXTS]
    expected = [outputs(model, text).logits[0].numpy() for text in pairs]
    np.testing.assert_allclose(load(**settings).forward(pairs), expected, atol=2e-3)


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_vector_does_not_depend_on_its_batch_or_the_threads(load, tmp_path, activations):
    model = write_encoder(tmp_path)
    runner = load(activations=activations)
    assert runner.facts.activations == activations
    together = runner.forward(TEXTS)
    one_thread = load(activations=activations, threads=1)
    assert (together == [one_thread.forward([text])[0] for text in TEXTS]).all()
    np.testing.assert_allclose(together[-1], states(model, TEXTS[-1]).mean(axis=0), atol=0.05)


def test_pooling_projection_and_length_come_from_the_models_files(load, tmp_path):
    model = write_encoder(tmp_path)
    modes = {"pooling_mode": ["lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens"]}
    dense = {"in_features": 360, "out_features": 8, "activation_function": "torch.nn.Tanh"}
    write_modules(tmp_path, ("Pooling", modes), ("Dense", dense), ("Normalize", {}))
    weight = np.random.default_rng(0).normal(0, 0.02, (8, 360)).astype(np.float32)
    tensors = {"linear.weight": weight, "linear.bias": np.ones(8, np.float32)}
    save_file(tensors, tmp_path / "2_Dense/model.safetensors")
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 20}))

    runner = load(activations="int16", max_context=4096)
    assert (runner.facts.context, runner.facts.pooling.is_normalized) == (20, True)
    x = states(model, TEXTS[1])
    pooled = [x[-1], x.max(0), x[0], np.arange(1, 6) @ x / 15, x.sum(0) / 5**0.5]
    expected = np.tanh(weight @ np.concatenate(pooled) + 1)
    found = runner.forward(TEXTS[:2])[1]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=2e-3)


def test_what_cannot_be_run_stops_the_start(load, tmp_path):
    write_encoder(tmp_path)
    write_modules(tmp_path, MEAN, ("Router", {}))
    with pytest.raises(StartupError, match="lists Transformer, Pooling, Router"):
        load()
    write_modules(tmp_path, ("Pooling", {"pooling_mode": "median"}))
    with pytest.raises(StartupError, match="unknown pooling mode 'median'"):
        load()
    write_encoder(tmp_path, "bert", AutoModelForSequenceClassification, num_labels=3)
    with pytest.raises(StartupError, match="3 classes"):
        load()


def test_a_query_passes_a_bulk_job_which_still_moves(load, tmp_path):
    write_encoder(tmp_path)
    worker = PoolingWorker(load(step_tokens=64, quantization="4bit"))

    def step(**arrivals):
        for id_, lengths in arrivals.items():
            sequence = {"prompt": [5] * sum(lengths), "texts": Texts(lengths), "end_tokens": []}
            worker.start(Generate(id=id_, max_tokens=1, seed=0, sampling=Sampling(), **sequence))
        return [token.id for token in worker.step(lambda: False).tokens]

    assert step(bulk=[32, 32], more=[64], one=[5], two=[6]) == ["one", "two"]
    assert step(three=[5]) == ["bulk"]
    assert step(four=[5]) == ["three", "four"]
    assert step() == ["more"]
    assert worker.is_idle
