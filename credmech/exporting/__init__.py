"""Take edits away: in a file of their own, or in the weights of a checkpoint."""
