"""Traces mask functions and score functions into the nodes of a regard_function."""
