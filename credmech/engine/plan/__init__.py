"""Decide which forward passes to run. Nothing here touches a model."""
