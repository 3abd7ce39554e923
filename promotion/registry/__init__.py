"""Everything kept in MLflow: runs, versions and the journal."""
