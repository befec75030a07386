"""Models with Gemma 4's and gpt-oss's published templates and control tokens, over bytes."""

import functools
import json
from importlib.metadata import distribution

import tokenizers

from tests.support.tokenizers import save, write_byte_level

GEMMA_CONTROLS = ["<bos>", "<|think|>", '<|"|>'] + [
    token
    for name in ("turn", "channel", "tool", "tool_call", "tool_response")
    for token in (f"<|{name}>", f"<{name}|>")
]
HARMONY_CONTROLS = [
    f"<|{name}|>" for name in ("start", "end", "channel", "constrain", "message", "return", "call")
]
# Those of the small models, and then of the large ones. The last of each is the current one.
GEMMA_REVISIONS = [
    f"gemma4{each}" for each in ("_v2", "_v3", "", *(f"_v{n}" for n in range(4, 11)))
]


def published(name):
    """TRL is not imported, since that takes seconds."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def write_tokenizer(folder, name):
    """Its own end token is <|end|>, which must not end a reply of gpt-oss's."""
    tokenizer = write_byte_level(folder)
    tokenizer.add_special_tokens(HARMONY_CONTROLS if name == "gptoss" else GEMMA_CONTROLS)
    named = {"eos_token": "<|end|>"} | ({} if name == "gptoss" else {"bos_token": "<bos>"})
    return save(tokenizer, folder, chat_template=published(name), **named)


def write_model(folder, name, **config):
    """For scripted.py, which then follows an Actor."""
    folder.mkdir()
    own = {"vocab_size": write_tokenizer(folder, name).get_vocab_size(), "acts": True}
    config = {"step_seconds": 0, "context": 4096, "runner": "cpu"} | own | config
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text("{}")
    return folder


class Actor:
    """Says what is between the last two ~ of its prompt, with control tokens for their names. A ¦
    within a name keeps it text. Whatever the prompt has after the reply's opening counts as said.
    """

    def __init__(self, folder):
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._encode = functools.cache(lambda text: tokenizer.encode(text).ids)
        self._decode = functools.cache(tokenizer.decode)
        cues = ("<|start|>assistant", "<|turn>model\n", "<tool_response|>")
        self._cues = list(map(self._encode, cues))

    def next_token(self, tokens):
        (mark,) = self._encode("~")
        marks = [at for at, token in enumerate(tokens) if token == mark]
        if len(marks) < 2:  # as when a worker warms up
            return 0
        script = self._decode(tuple(tokens[marks[-2] + 1 : marks[-1]]))
        lines = [token for part in script.split("¦") for token in self._encode(part)]
        starts = (
            at + len(cue)
            for at in range(marks[-1], len(tokens))
            for cue in self._cues
            if tokens[at : at + len(cue)] == cue
        )
        said = len(tokens) - next(starts, 0)  # there is none after a ~ that a worker has guessed
        return lines[min(said, len(lines) - 1)] if lines else 0
