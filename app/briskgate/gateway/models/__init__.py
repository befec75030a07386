"""The served models. Each is one `Backend`, whether our workers run it or upstreams do."""
