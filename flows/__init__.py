"""Everything that starts work: the Prefect flows, the command line and the demo."""
