"""Pooling models for the tests: two real ones, and tiny ones with random weights."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.tiny_models import randomize

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VOCAB = 200
SIZES = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 3}
OWN_SIZES = {"distilbert": {"dim": 72, "hidden_dim": 100, "n_heads": 3}}


def write_encoder(folder, family="bert", auto_class=transformers.AutoModel, **config):
    options = {"vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 66}
    options |= OWN_SIZES.get(family, SIZES) | config
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, **options))
    randomize(model)
    model.save_pretrained(folder)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *(f"w{id_}" for id_ in range(4, VOCAB))]
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval()


def write_modules(folder, *modules):
    """As sentence-transformers does. Each is its kind and its config."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / listed[-1]["path"]).mkdir(exist_ok=True)
        (folder / listed[-1]["path"] / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
