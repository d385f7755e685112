"""Starts the `regard` command that the wheel carries. It lies outside the package, whose import may load torch."""

import os
import runpy
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).with_name("regard")
    folders = runpy.run_path(str(package / "_nvrtc.py"))["nvrtc_folders"]()
    # The library then chooses as it does for the package, so `regard compile` fills the cache that Python reads.
    listed = os.environ.get("REGARD_NVRTC_FOLDERS", "")
    os.environ["REGARD_NVRTC_FOLDERS"] = ":".join([*map(str, folders), listed])
    os.execv(package / "bin" / "regard", ["regard", *sys.argv[1:]])
