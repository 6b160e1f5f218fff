"""Check each shortcut against the plain path."""
