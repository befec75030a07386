"""Making a model lighter, and measuring what that costs: compare, prune and tune."""
