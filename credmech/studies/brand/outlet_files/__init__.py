"""The cells, ratings and rows of a user's table of outlets."""
