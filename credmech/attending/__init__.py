"""Read attention between named positions, and sweep edits of it over layers."""
