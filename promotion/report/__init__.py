"""What a reviewer sees in MLflow: descriptions, metric charts and one HTML page."""
