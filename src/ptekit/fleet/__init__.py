"""`ptekit build`: models by targets by precisions, on this machine or on a Ray cluster."""
