"""Load or wrap a model, and choose its devices and dtype."""
