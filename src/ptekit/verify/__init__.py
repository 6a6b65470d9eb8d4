"""The check: run the serialized bytes, and judge them against the eager float model."""
