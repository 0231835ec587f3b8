"""Find image files, and turn one into pixels."""
