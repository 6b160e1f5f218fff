"""Find a model's blocks, and the sites in them, by structure."""
