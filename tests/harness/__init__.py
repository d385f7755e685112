"""Drives any engine through the C interface, and judges it against a float64 oracle. See docs/internals/testing.md."""
