"""Metrics, logs, spans and profiles."""
