"""Run a plan's forward passes."""
