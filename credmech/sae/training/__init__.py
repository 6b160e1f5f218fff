"""The TopK trainer."""
