"""The rules that end a reply before the model does."""
