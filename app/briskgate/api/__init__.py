"""HTTP only: routes, wire schemas, SSE and errors."""
