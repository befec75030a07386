"""From a model's tokens or chunks to a reply's deltas: text, tool calls and stop rules."""
