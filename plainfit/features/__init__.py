"""A model over a whole set, and heads on its features."""
