"""One module for each format of the event store."""
