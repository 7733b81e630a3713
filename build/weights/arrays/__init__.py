"""Weights that a trainer hands over in memory."""
