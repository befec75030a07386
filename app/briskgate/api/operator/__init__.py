"""The routes that probes, Prometheus and operators call."""
