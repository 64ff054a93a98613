"""The geodesic B-score and its cross-validation."""
