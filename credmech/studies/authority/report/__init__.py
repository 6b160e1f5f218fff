"""The tables, verdicts and report, from the saved rows alone."""
