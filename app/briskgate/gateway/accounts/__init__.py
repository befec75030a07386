"""What each tenant uses, by day and model, and its budget for the day."""
