"""Live traffic: the router, and its gateway."""
