"""Closed models behind OpenAI-compatible endpoints."""
