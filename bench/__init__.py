"""Regard's benchmarks. docs/reference/bench.md gives the commands, and docs/reference/performance.md the method."""

import importlib.util
import os
import sys
from pathlib import Path

# A checkout that is built but not installed can be measured as it is.
if "regard" not in sys.modules and importlib.util.find_spec("regard") is None:
    sys.path.append(str(Path(os.environ.get("REGARD_BUILD", Path(__file__).parent.parent / "build")) / "python"))
