"""The source of dashboards/briskgate.json. `make dashboard` writes that."""
