"""From messages to tokens, without importing transformers, which would bring torch."""
