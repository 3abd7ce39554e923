"""The gateway: the router behind HTTP."""
