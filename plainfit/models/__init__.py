"""Build, open and run a model."""
