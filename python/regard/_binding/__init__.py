"""The Python half of the C extension: a call's arguments, its outputs' layout and its launch."""
