import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from briskgate.corpus.reader import SAMPLE
from briskgate.optimize.channels import choose_and_refit
from tests.support.tiny_models import (
    all_logits,
    load_runner,
    random_tokens,
    reference_logits,
    write_model,
)

TOKENS = random_tokens(40)
QUICK = ("--data", "text.txt", "--calibration-tokens", 3000, "--no-timing")


@pytest.fixture(autouse=True)
def _text(tmp_path):
    chats = map(json.loads, SAMPLE.read_text().splitlines())
    lines = ({"text": each["content"][:150]} for chat in chats for each in chat["messages"])
    (tmp_path / "text.txt").write_text("\n".join(map(json.dumps, lines)))


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def record(folder="out"):
    return json.loads(Path(folder, "briskgate.json").read_text())


def test_the_refit_is_the_least_squares_one_and_drops_what_others_can_stand_in_for():
    torch.manual_seed(0)
    inputs, weights = torch.randn(4000, 12).double(), torch.randn(12, 5).double()
    inputs[:, 7] = inputs[:, 2]
    weights[[2, 7]] *= 3  # so that ranking by size would keep both
    weights[4] *= 0.01
    gram, nothing = inputs.T @ inputs, torch.zeros_like(weights)
    importance = gram.diagonal() * weights.square().sum(1)
    kept, refitted = choose_and_refit(weights, gram, nothing, 10, importance)
    assert set(range(12)) - set(kept.tolist()) in ({4, 2}, {4, 7})
    best = torch.linalg.lstsq(inputs[:, kept], inputs @ weights).solution
    assert (refitted - best).norm() < 0.02 * best.norm()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"num_hidden_layers": 3, "mlp_bias": True, "dtype": torch.bfloat16}),
        ("qwen3", {"num_hidden_layers": 3, "use_sliding_window": True, "max_window_layers": 2}),
        ("gpt2", {"n_layer": 3}),
    ],
)
def test_the_folder_is_smaller_and_every_loader_agrees_on_it(briskgate, cache_dir, family, config):
    base = write_model(Path("base").resolve(), family, **config)
    out, _ = briskgate("prune", base, "--ratio", "35%", "--layers", 1, "--out", "out", *QUICK)
    before, after = stock(base), stock("out")
    assert 0.6 < after.num_parameters() / before.num_parameters() <= 0.65
    assert (after.config.num_hidden_layers, after.dtype) == (2, before.dtype)
    assert [s["weights"] for s in record()["stages"]] == [
        m.num_parameters() for m in (before, after)
    ]
    expected = reference_logits("out", TOKENS)
    for quantization, tolerance in (("none", 1e-4), ("8bit", 0.06)):
        runner = load_runner(Path("out").resolve(), cache_dir, quantization=quantization)
        assert np.std(all_logits(runner, TOKENS) - expected) < tolerance * expected.std()
    assert "Perplexity, held-out" in out


@pytest.mark.parametrize(("family", "ratio"), [("llama", 0.34), ("gpt2", 0.29)])
def test_what_does_nothing_is_what_goes(briskgate, family, ratio):
    sizes = {"n_layer": 3, "n_inner": 96} if family == "gpt2" else {"num_hidden_layers": 3}
    model = stock(write_model(Path("base"), family, **sizes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if ".1." in name and any(part in name for part in ("o_proj", "down_proj", "c_proj")):
                weight.zero_()
            elif name.endswith(("down_proj.weight", "mlp.c_proj.weight")):
                (weight if family == "gpt2" else weight.T)[::2] = 0
    model.save_pretrained("base")
    briskgate("prune", "base", "--ratio", ratio, "--layers", 1, "--out", "out", *QUICK)
    assert record()["removed_layers"] == [1]
    assert 48 <= record()["stages"][1]["width"] <= 80
    expected = reference_logits("base", TOKENS)
    assert np.std(reference_logits("out", TOKENS) - expected) < 0.01 * expected.std()


def test_it_writes_its_own_text_and_times_both_models(briskgate, monkeypatch):
    monkeypatch.setattr("briskgate.cli.prune.TIMED_ROUNDS", 1)
    monkeypatch.setattr("briskgate.cli.prune.TIMED_CHATS", 1)
    write_model(Path("base"), max_position_embeddings=2048)
    out, err = briskgate(
        "prune", "base", "--ratio", 0.2, "--calibration-tokens", 900, "--out", "out"
    )
    assert all(step in err for step in ("Writing calibration", "Pruning", "Timing"))
    assert all(row in out for row in ("Perplexity, held-out", "Tokens/s", "serve --model out"))


def test_distilling_wins_back_what_the_refit_lost_or_is_undone(briskgate):
    model = stock(write_model(Path("base")))
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    texts = [json.loads(line)["text"] for line in Path("text.txt").read_text().splitlines()]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for text in texts * 2:  # so that it knows something that pruning can damage
        tokens = tokenizer(text, return_tensors="pt").input_ids
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("base")
    flags = ["prune", "base", "--ratio", 0.3, "--distill", 20_000, *QUICK, "--learning-rate"]
    briskgate(*flags, 1e-3, "--out", "out")
    original, refitted, distilled = (s["perplexities"]["held-out"] for s in record()["stages"])
    assert original < refitted > distilled
    assert "is undone" in briskgate(*flags, 1, "--out", "undone").err
    briskgate("prune", "base", "--ratio", 0.3, *QUICK, "--out", "refitted")
    assert len({Path(f, "model.safetensors").read_bytes() for f in ("undone", "refitted")}) == 1


@pytest.mark.parametrize(
    ("family", "flags", "problem"),
    [
        ("llama", "--ratio 0.9 --out out", r"At most \d+% of this model"),
        ("llama", "--ratio 0.1 --layers 2 --out out", "the model has only 2"),
        ("llama", "--ratio 0 --out out", "removes nothing"),
        ("llama", "--ratio 0.1 --out base --overwrite", "would delete base"),
        ("bloom", "--ratio 0.1 --out out", "this model is bloom"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_nothing(briskgate, family, flags, problem):
    write_model(Path("base"), family)
    with pytest.raises(SystemExit, match=problem):
        briskgate("prune", "base", *flags.split(), *QUICK)
    assert sorted(path.name for path in Path().iterdir()) == ["base", "text.txt"]
