"""BERT-type encoders, on the kernels that run decoders."""
