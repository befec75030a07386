"""Text to tokens and back, without importing transformers, which would bring torch."""
