"""On PYTHONPATH after the product's stand-ins, this gives ranks and stages the tests' fixtures and variants.

PILOTHOUSE_TEST_PATCH may name a Python file, which they then run too, once Megatron-Bridge is imported.
"""

import atexit
import gc
import os
import runpy
import sys

# As in tests/support/startup, which this hides.
gc.set_threshold(100_000)
if "LOCAL_RANK" not in os.environ:
    atexit.register(gc.freeze)

if any(word == "entry" or word.endswith("/bridge/stages.py") for word in sys.orig_argv):
    # `datasets` takes the name rajpurkar/squad for a folder, if there is one.
    os.chdir(os.environ.get("PILOTHOUSE_TEST_FIXTURES", "."))
    names, patch = os.environ.get("PILOTHOUSE_TEST_VARIANTS", "").split(), os.environ.get("PILOTHOUSE_TEST_PATCH")
    if names or patch:
        import megatron.bridge  # noqa: F401
        from variants import VARIANTS

        for name in names:
            VARIANTS[name]()
        if patch:
            runpy.run_path(patch)
