"""With this folder and its parent on PYTHONPATH, a rank or a stage runs the real NeMo 2 on a CPU."""

import sys

if "--multiprocessing-fork" in sys.orig_argv or "/engines/nemo2/" in "".join(sys.orig_argv[1:2]):
    import nemo_cpu_training

    nemo_cpu_training.install(writer_only="--multiprocessing-fork" in sys.orig_argv)
