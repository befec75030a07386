"""Models that read a whole text and give one result for it: a vector, or a score."""
