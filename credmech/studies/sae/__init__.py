"""Train and evaluate one SAE for each layer and seed."""
