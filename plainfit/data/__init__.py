"""A set of labelled images, and its cache."""
