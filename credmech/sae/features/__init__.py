"""What an SAE's features fire on, and what they cause."""
