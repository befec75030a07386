"""llama.cpp's GGUF files.

A file is described once, as a small Hugging Face folder: a config, a tokenizer, a template, and an
index that gives its tensors transformers' names. The weights stay where they are.
"""

INDEX = "gguf.json"
