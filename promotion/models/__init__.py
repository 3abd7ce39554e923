"""Training candidates, the model they ship as, and the baseline they face."""
