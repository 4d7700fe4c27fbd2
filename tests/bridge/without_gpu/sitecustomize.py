"""With this folder on PYTHONPATH, a rank or a stage runs the real Megatron-Bridge on a CPU."""

import os
import sys

if "--multiprocessing-fork" in sys.orig_argv:
    import cpu_training

    cpu_training.install_for_writer()
elif any(word == "entry" or word.endswith("/bridge/stages.py") for word in sys.orig_argv):
    # `datasets` takes the name rajpurkar/squad for a folder, if there is one.
    os.chdir(os.environ["PILOTHOUSE_TEST_FIXTURES"])
    import cpu_training

    cpu_training.install()
