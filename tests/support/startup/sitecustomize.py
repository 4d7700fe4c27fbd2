"""Spares each Python that the tests start the collecting of garbage, which is a third of a short life with torch."""

import atexit
import gc
import os

gc.set_threshold(100_000)  # importing makes many objects, and next to no garbage
if "LOCAL_RANK" not in os.environ:  # how a rank ends is under test
    atexit.register(gc.freeze)
