"""regard.Mask: tracing its function, building it, and looking at it."""
