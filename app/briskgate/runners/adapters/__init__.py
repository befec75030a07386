"""LoRA adapters that are applied beside their base, so that many share its weights and batches."""
