"""Model execution: token ids in, logits out."""
