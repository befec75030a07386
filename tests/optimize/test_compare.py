import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.tiny_models import reference_logits, write_model
from tests.support.tokenizers import write_sentencepiece

ANSWER = "the answer, which is long enough to take two steps. " * 3


def logprobs(model):
    """Of the answer, by stock transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(f"<|user|>hi<|end|><|reply|>{ANSWER.strip()}").input_ids
    rows = torch.tensor(reference_logits(model, tokens)).double().log_softmax(-1)[4:-1]
    return rows, -rows.gather(1, torch.tensor(tokens[5:])[:, None]).sum().item()


def test_the_figures_are_those_of_transformers_and_the_choice_follows_from_them(briskgate):
    write_model(Path("a"))
    write_model(Path("b"), seed=1)
    write_sentencepiece(write_model(Path("other"), "gpt2"))
    Path("chats.csv").write_text(f'prompt,response\nhi,"{ANSWER}"\n{"long " * 60},left out\n')
    flags = ["--data", "chats.csv", "--rounds", 1, "--max-tokens", 8, "--max-loss", 0]
    out, err = briskgate("compare", "a", "a:4bit", "b:float32", "other", *flags)

    report = json.loads(Path("compare.json").read_text())
    a, four, b, other = found = report["candidates"]
    assert [each["quantization"] for each in found] == ["8bit", "4bit", "none", "8bit"]
    (rows_a, loss_a), (rows_b, loss_b) = logprobs("a"), logprobs("b")
    for each, loss in ((a, loss_a), (b, loss_b)):
        assert each["bits_per_byte"] == pytest.approx(loss / math.log(2) / (len(ANSWER) - 1), 1e-3)
    assert b["kl"] == pytest.approx((rows_a.exp() * (rows_a - rows_b)).sum(1).mean().item(), 1e-2)
    assert (a["kl"], a["same_top_token"]) == (pytest.approx(0, abs=1e-5), 1)
    assert b["same_top_token"] < 0.2
    assert (other["kl"], other["same_top_token"]) == (None, None)
    assert all(each["reply_tokens_mean"] == 8 and each["memory_mb"] > 50 for each in found)
    assert four["weights_mb"] < a["weights_mb"] < b["weights_mb"]

    allowed = [each for each in found if each["bits_per_byte"] <= a["bits_per_byte"]]
    best = min(allowed, key=lambda each: each["reply_mean_ms"])
    assert report["recommended"] == best["candidate"]
    assert out.rstrip().endswith(best["serve"])
    assert "longer than 256 tokens: line 3" in err
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("candidate", "problem"), [("./missing", "does not exist"), ("a:3bit", "nor ends in one of")]
)
def test_a_bad_candidate_is_refused_before_any_is_timed(briskgate, capsys, candidate, problem):
    write_model(Path("a"))
    with pytest.raises(SystemExit, match=problem):
        briskgate("compare", "a", candidate)
    assert "Timing" not in capsys.readouterr().err


def test_a_model_is_timed_alone_and_with_each_draft(briskgate):
    write_model(Path("a"))
    write_model(Path("b"), num_hidden_layers=1)
    Path("chats.jsonl").write_text('{"turns": ["hi"]}')
    flags = ["--data", "chats.jsonl", "--rounds", 1, "--max-tokens", 30]
    out, _ = briskgate("compare", "a", "--draft", "b:8bit", *flags)
    report = json.loads(Path("compare.json").read_text())
    alone, drafted = report["drafts"]
    assert (alone["draft"], alone["speedup"], alone["model_proposed"]) == (None, 1, 0)
    assert drafted["serve"].startswith("briskgate serve --model a --draft-model b:8bit")
    assert drafted["reply_tokens_mean"] == alone["reply_tokens_mean"]
    best = max(alone, drafted, key=lambda each: each["tokens_per_second"])
    assert (report["recommended"], out.rstrip().endswith(best["serve"])) == (best["draft"], True)
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")

    write_sentencepiece(write_model(Path("other")))
    with pytest.raises(SystemExit, match="another vocabulary"):
        briskgate("compare", "a", "--draft", "other")
    with pytest.raises(SystemExit, match="name the one model"):
        briskgate("compare", "a", "b", "--draft", "b")
