"""The brand study: its design, its stages, and the sections of its report."""
