"""JSON output and tool calls: what the model is told, held to, and understood to say."""
