"""Regard in the place of torch's own attention."""
