"""A low-latency, OpenAI-compatible gateway for GPT models."""

__version__ = "0.3.0"
