import gc
import subprocess
import sys

import pytest

from jaxir.collector import long_lived


def test_collection_resumes_after_an_error():
    with pytest.raises(ImportError), long_lived():
        raise ImportError
    assert gc.isenabled()


def test_the_programs_own_settings_stay():
    code = """import gc, runpy, sys
long_lived = runpy.run_path(sys.argv[1])["long_lived"]
gc.disable(), gc.freeze()
with long_lived(): pass
print(gc.isenabled(), gc.get_freeze_count() > 1000)"""
    done = subprocess.run(
        [sys.executable, "-c", code, sys.modules[long_lived.__module__].__file__], capture_output=True
    )
    assert done.stdout == b"False True\n"
