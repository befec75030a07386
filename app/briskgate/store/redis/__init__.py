"""The stores that replicas share."""
