"""`import regard` where torch cannot be imported."""

import subprocess
import sys

JOB = """
import sys
sys.modules["torch"] = None
import pytest, regard
assert regard.__version__ and not hasattr(regard, "misspelt") and not hasattr(regard._C, "forward")
for name in regard.__all__:
    with pytest.raises(ImportError, match=rf"regard.{name} needs torch .*pip install 'regard.torch.'"):
        exec(f"from regard import {name}")
"""


def test_the_package_imports_and_its_functions_say_what_they_need():
    result = subprocess.run([sys.executable, "-c", JOB], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
