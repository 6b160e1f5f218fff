"""The stages: each asks the model, and saves its replies or margins as rows."""
