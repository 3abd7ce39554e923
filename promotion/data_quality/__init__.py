"""Data validation for rolling rounds: anomalies in the new rows, and the response to each."""
