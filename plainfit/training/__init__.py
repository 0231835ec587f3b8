"""What the training loop calls, and the run folder."""
