"""Activations in memory, one prompt at a time, and on disk."""
