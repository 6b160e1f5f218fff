"""What a model is asked about a page, and how its answers are measured."""
