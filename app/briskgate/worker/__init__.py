"""The worker process: read messages, step, send one frame."""
