"""The stages. Each module has one or two, and the estimates that follow from their rows."""
