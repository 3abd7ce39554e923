"""The event store: what routers served, the feedback on it, and reading both back."""
