"""On the one-at-a-time path, a long prompt must not leave its worker silent."""

from briskgate.protocol import Sampling
from briskgate.runners.torch import progress
from tests.support.stepping import generate, new_worker
from tests.support.tiny_models import load_runner, random_tokens, write_model


def passes_of(runner, prompt):
    lengths = []
    runner.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: lengths.append(inputs[0].shape[1])
    )
    job = {"prompt": prompt, "seed": 1, "max_tokens": 2, "sampling": Sampling()}
    generate(new_worker(runner, 24, 8), (0, job))
    return lengths


def test_a_prompt_is_read_in_steps_if_the_cache_takes_them(tmp_path, cache_dir):
    runner = load_runner(write_model(tmp_path, "bloom"), cache_dir, quantization="none")
    assert not runner.facts.batching
    assert passes_of(runner, random_tokens(70)) == [24, 24, 22, 1]


def test_a_long_pass_reports_after_its_layers_and_a_short_one_does_not(
    tmp_path, cache_dir, monkeypatch
):
    runner = load_runner(write_model(tmp_path, "mamba"), cache_dir, quantization="none")
    reports = []
    runner.report_progress(lambda: reports.append(None))
    monkeypatch.setattr(progress, "REPORT_SECONDS", 3600)
    passes = len(passes_of(runner, random_tokens(70)))
    assert not reports
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    passes_of(runner, random_tokens(70))
    assert len(reports) == passes * runner.model.config.num_hidden_layers
