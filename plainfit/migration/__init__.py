"""All that knows of checkpoint formats 1 to 5. Their rules are frozen, and no new run follows them."""
