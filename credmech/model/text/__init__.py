"""Prompts and answers as token ids, through the model's own chat template."""
