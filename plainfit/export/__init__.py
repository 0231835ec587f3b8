"""What export.py calls."""
