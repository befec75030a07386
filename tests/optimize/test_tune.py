import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from briskgate.optimize import resumption
from briskgate.optimize.training import Trainer
from tests.support.server import text
from tests.support.tiny_models import all_logits, load_runner, random_tokens, write_model

LEARN = ("--data", "chats.csv", "--learning-rate", 0.005, "--split", 0.2)


@pytest.fixture(autouse=True)
def _chats(tmp_path):
    rows = (f"{n} {animal},{said}" for n in range(20) for animal, said in ("cm", "dw"))
    (tmp_path / "chats.csv").write_text("prompt,response\n" + "\n".join(rows))


def at_step(monkeypatch, number, action):
    def step(trainer, real=Trainer.step):
        if trainer.steps_done == number:
            action()
        return real(trainer)

    monkeypatch.setattr(Trainer, "step", step)


def test_serve_loads_the_adapter_and_it_has_learnt(briskgate, serve):
    write_model(Path("base"))
    out, _ = briskgate("tune", "base", *LEARN, "--epochs", 20, "--out", "lora")
    before, after = json.loads(Path("lora/briskgate.json").read_text())["held_out"]
    assert (before["exact"], after["exact"]) == (0, 1)
    assert "briskgate serve --model lora" in out
    assert sorted(os.listdir()) == ["base", "chats.csv", "lora"]  # noqa: PTH208
    server = serve("--model", Path("lora").resolve())
    assert [text(server.chat(f"27 {animal}")) for animal in "cd"] == ["m", "w"]


def test_a_merged_folder_equals_its_adapter(briskgate, cache_dir):
    write_model(Path("base"), "gpt2")
    briskgate("tune", "base", *LEARN, "--out", "lora")
    briskgate("tune", "base", *LEARN, "--out", "merged", "--merge")
    base, adapted, merged = (
        all_logits(load_runner(Path(name).resolve(), cache_dir), random_tokens(20))
        for name in ("base", "lora", "merged")
    )
    assert np.array_equal(adapted, merged)
    with pytest.raises(SystemExit, match="would delete"):
        briskgate("tune", "lora", *LEARN, "--out", "base", "--merge", "--overwrite")
    assert np.std(merged - base) > 0.1 * base.std()


@pytest.mark.parametrize("how", ["a signal", "a crash"])
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(briskgate, monkeypatch, how):
    write_model(Path("base"), "gpt2")  # which has dropout
    briskgate("tune", "base", *LEARN, "--out", "unbroken")
    with monkeypatch.context() as patch:
        if how == "a signal":
            at_step(patch, 4, lambda: signal.raise_signal(signal.SIGINT))
        else:
            patch.setattr(resumption, "SAVE_SECONDS", 0)
            at_step(patch, 5, lambda: 1 / 0)
        with pytest.raises(SystemExit if how == "a signal" else ZeroDivisionError):
            briskgate("tune", "base", *LEARN, "--out", "lora")
    assert not Path("lora").exists()
    with pytest.raises(SystemExit, match=r"differed in --rank.*--restart"):
        briskgate("tune", "base", *LEARN, "--out", "lora", "--rank", 2)
    assert "Resuming after step 5 of 12" in briskgate("tune", "base", *LEARN, "--out", "lora").err
    weights = {
        Path(name, "adapter_model.safetensors").read_bytes() for name in ("unbroken", "lora")
    }
    assert len(weights) == 1


def test_a_damaged_checkpoint_is_kept_until_the_user_says(briskgate):
    write_model(Path("base"))
    Path("lora.checkpoint").write_bytes(b"PK\3\4 cut short")
    with pytest.raises(SystemExit, match="is damaged"):
        briskgate("tune", "base", *LEARN, "--out", "lora")
    briskgate("tune", "base", *LEARN, "--out", "lora", "--restart")
    with pytest.raises(SystemExit, match="add --overwrite"):
        briskgate("tune", "base", *LEARN, "--out", "lora")
