"""Edits and subspaces that are fitted to data."""
