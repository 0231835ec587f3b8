"""The run folder: a run's state, its images, resuming, best.pth and the report."""
