"""Apply edits and read activations during one forward pass."""
