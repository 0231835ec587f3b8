"""Logits and labels to figures."""
