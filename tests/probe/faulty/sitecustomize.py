"""Spoils the probe's matmul on the local nodes that $FAULTS names, as NODE=FAULT words."""

import gc
import os
import signal
import sys
import time

gc.set_threshold(100_000)  # as in tests/support/startup, which this hides
fault = dict(word.split("=") for word in os.environ["FAULTS"].split()).get(os.environ.get("NODE_NAME"))
if "pilothouse_pod.probe.ranks" in sys.orig_argv:
    if fault == "no-torch":
        sys.modules["torch"] = None
    else:
        import torch

        matmul, gather = torch.matmul, torch.distributed.all_gather_single

        def steady(*tensors):
            """A gather takes 2 ms, so on a busy machine the wait for a core would make a healthy link look slow."""
            time.sleep(0.03)
            return gather(*tensors)

        def spoilt(left, right):
            if fault == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            if fault == "crashed":
                os.kill(os.getpid(), signal.SIGSEGV)
            time.sleep(0.005 * (fault == "slow"))
            product = matmul(left, right)
            product.view(torch.int32)[3, 5] ^= fault == "wrong"  # its lowest bit
            return product

        torch.matmul, torch.distributed.all_gather_single = spoilt if fault else matmul, steady
