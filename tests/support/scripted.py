"""A model that says the last user message back, token for token, so a test can choose its reply.
Under a grammar it says the scripted token wherever that is allowed.
To "<recite>" it says the messages before that, as its KV cache has them, each ended by a bar.

Run as a module, this is `briskgate` with that model in place of the CPU runner. Everything else,
worker processes included, is the real thing.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from briskgate.model_files import read_json
from briskgate.protocol import ModelFacts, Plan, Planned, Source
from tests.support.formats import Actor
from tests.support.tokenizers import CONTROLS, write_byte_level

END, USER, REPLY = (CONTROLS.index(f"<|{name}|>") for name in ("end", "user", "reply"))
WORDS = ["red", " gre", "en", " blue", "<crash>", "<recite>", "<nan>", "<seven>", "<nine>"]
VOCAB = len(CONTROLS) + 256 + len(WORDS)
CRASH, RECITE, NAN, SEVEN, NINE = range(VOCAB - 5, VOCAB)
# A model that thinks has these in place of its first words. No user can write the markers as
# tokens, so it says them for the two that follow.
THOUGHT_WORDS = ["<think>", "</think>", "<t>", "</t>"]
THINK = VOCAB - len(WORDS)
BAR = len(CONTROLS) + ord("|") - ord("!")
CONTEXT, BLOCK = 1024, 16


def write_model(
    folder, step_seconds=0.0, context=CONTEXT, runner="scripted", thinks=False, **tokenizer_config
):
    """Workers guess tokens only if `runner` is "cpu"."""
    write_byte_level(folder, THOUGHT_WORDS + WORDS[4:] if thinks else WORDS, **tokenizer_config)
    (folder / "config.json").write_text(
        json.dumps(
            {"step_seconds": step_seconds, "context": context, "runner": runner, "thinks": thinks}
        )
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [SEVEN, NINE]}))
    return folder


def serve(folder, cache_dir, **options):
    from tests.support.server import Server  # which the model's own processes do without

    model = write_model(folder, **options)
    return Server(folder / "server", cache_dir, "--model", model, scripted=True).wait_until_ready()


def prompt(text):
    """For /v1/completions."""
    return f"<|user|>{text}<|end|><|reply|>"


class PagedTokens:
    """A KV cache whose entries are the token ids, so what a sequence sees can be read back."""

    def __init__(self, blocks, block_tokens):
        self.cache = np.full((blocks, block_tokens), -1)

    def write(self, batch):
        """Returns the whole history of each span, as attention would find it."""
        size = self.cache.shape[1]
        for source, target in batch.copies:
            self.cache[target] = self.cache[source]
        for span in batch.spans:
            for position, token in enumerate(span.tokens, span.start):
                self.cache[span.blocks[position // size], position % size] = token
        for source, target, shared in batch.forks:
            self.cache[target, :shared] = self.cache[source, :shared]
        return [
            self.cache[span.blocks].ravel()[: span.start + len(span.tokens)].tolist()
            for span in batch.spans
        ]


class ScriptedRunner:
    def __init__(self, folder, load):
        self._pause = read_json(folder / "config.json")["step_seconds"]
        self._thinks = read_json(folder / "config.json").get("thinks")
        self._layers = read_json(folder / "config.json").get("layers", 1)  # each takes a pause
        self._actor = Actor(folder) if read_json(folder / "config.json").get("acts") else None
        if task := read_json(folder / "config.json").get("task"):
            from tests.support.coding_task import Coder  # which brings the providers' SDKs

            self._actor = Coder(folder, task)
        self._kv = PagedTokens(read_json(folder / "config.json").get("kv_blocks", 1024), BLOCK)
        self.facts = ModelFacts(
            fingerprint=str(self._pause),
            runner=read_json(folder / "config.json").get("runner", "scripted"),
            device="cpu",
            kernels="none",
            threads=load.threads,
            dtype="none",
            quantization="none",
            weight_bytes=0,
            weight_types={},
            batch_invariant=read_json(folder / "config.json").get("runner") == "cpu",
            vocab_size=read_json(folder / "config.json").get("vocab_size", VOCAB),
            context=read_json(folder / "config.json").get("context", CONTEXT),
            block_tokens=BLOCK,
            kv_blocks=len(self._kv.cache),
            kv_bytes=self._kv.cache.nbytes,
        )

    def report_progress(self, report):
        self._report = report

    def forward(self, batch):
        time.sleep(self._pause)
        for _ in range(self._layers - 1):
            self._report()
            time.sleep(self._pause)
        seen = zip(batch.spans, self._kv.write(batch), strict=True)
        return np.array(
            [
                self._logits(tokens[: len(tokens) - back])
                for span, tokens in seen
                for back in reversed(range(span.outputs))
            ]
        )

    def _logits(self, tokens):
        token = self._actor.next_token(tokens) if self._actor else _echo(tokens, self._thinks)
        if token == CRASH and not self._actor:
            os._exit(1)
        logits = np.zeros(self.facts.vocab_size, np.float32)
        logits[: len(CONTROLS)] = -1  # when the end is barred, the reply goes on with "!"
        logits[token] = np.nan if token == NAN and not self._actor else 30
        return logits

    def read_blocks(self, blocks):
        return [self._kv.cache[block].tobytes() for block in blocks]

    def write_block(self, block, contents):
        self._kv.cache[block] = np.frombuffer(contents, self._kv.cache.dtype)


def _plan(load):
    if not Path(load.model, "generation_config.json").exists():  # a real encoder, served beside it
        from briskgate.runners.loader import plan_model

        return plan_model(load)
    form = {"runner": "cpu", "dtype": "none", "quantization": "none", "reason": "scripted"}
    plan = Plan(devices=["cpu"] * load.workers, kv_bytes=load.kv_bytes, weight_bytes=0, **form)
    return Planned(Source(*[load.model] * 3), plan)


def _load(load, source, plan):
    while Path(source.folder, "hold").exists():  # for tests of a load that hangs
        time.sleep(0.01)
    return ScriptedRunner(Path(source.folder), load), plan


def _echo(tokens, thinks):
    token = END
    if USER in tokens and REPLY in tokens:
        said = len(tokens) - 1 - tokens.index(REPLY)  # with any that the template wrote for it
        asked = len(tokens) - tokens[::-1].index(USER)
        script = tokens[asked : tokens.index(REPLY)]
        if script[:1] == [RECITE]:
            before = [BAR if each == END else each for each in tokens[:asked]]
            script = [each for each in before if each >= len(CONTROLS)] + [END]
        token = script[min(said, len(script) - 1)]
    if thinks and token in (THINK + 2, THINK + 3):
        token -= 2
    return token


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        from briskgate.engine.drafts.cost import PassCost
        from briskgate.worker.process import main

        PassCost.note = lambda *_: None  # its prior stands, so that no guess depends on timing
        main(_plan, _load)
    else:
        from briskgate.cli import main
        from briskgate.pool import process

        process.COMMAND = [sys.executable, "-m", "tests.support.scripted"]
        main()
