"""What is kept of earlier replies, and the keys that keep tenants apart."""
