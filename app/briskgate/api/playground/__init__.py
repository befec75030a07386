"""The playground's page, and the routes that serve it."""
