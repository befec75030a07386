"""Models that other OpenAI-compatible servers run."""
