"""What a finished model writes."""
