"""Fit, compare, sweep and save directions, and make null directions to compare them with."""
