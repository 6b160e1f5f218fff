"""Parse the cells and ratings of a user's table of outlets, and sample its rows."""
