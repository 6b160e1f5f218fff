"""Encoded prompts as padded batches."""
