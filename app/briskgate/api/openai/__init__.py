"""OpenAI's API: its request bodies, its reply formats and its routes."""
