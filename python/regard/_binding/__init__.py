"""The Python half of the adapter for torch: a call's arguments, its outputs' layout and its launch."""

from regard import _C
from regard._binding import torch_objects

_C.bind_torch(torch_objects)
