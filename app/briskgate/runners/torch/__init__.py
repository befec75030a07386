"""The torch runner: transformers' model code, for GPUs, floats and any architecture."""
