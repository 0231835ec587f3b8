"""The checks of audit.py, and what it writes."""
