"""How two related models differ."""
