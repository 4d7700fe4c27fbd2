"""With this folder on PYTHONPATH, a rank or a stage runs the real Megatron-Bridge on a CPU."""

import atexit
import gc
import os
import sys

# As in tests/support/startup, which this hides.
gc.set_threshold(100_000)
if "LOCAL_RANK" not in os.environ:
    atexit.register(gc.freeze)

if "--multiprocessing-fork" in sys.orig_argv:
    import cpu_training

    cpu_training.install_for_writer()
elif any(word == "entry" or word.endswith("/bridge/stages.py") for word in sys.orig_argv):
    # `datasets` takes the name rajpurkar/squad for a folder, if there is one.
    os.chdir(os.environ["PILOTHOUSE_TEST_FIXTURES"])
    import cpu_training

    cpu_training.install()
