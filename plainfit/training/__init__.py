"""What the training loop calls: batches, augmentation, the head fit and the log."""
