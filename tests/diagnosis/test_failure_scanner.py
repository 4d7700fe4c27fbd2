# ruff: noqa: E501
import re
import tracemalloc

import pytest
from diagnosis_logs import (
    BANNER,
    GLOO,
    HARMLESS,
    NO_MODULE,
    OOM,
    T0,
    Scanner,
    chained,
    scanned,
    torchrun_failed,
    traceback,
    watchdog,
)
from hypothesis import given
from hypothesis import strategies as st

from pilothouse_pod.records.artifact_format import FATAL, FAULT, PEER_FAILED, UNKNOWN
from pilothouse_pod.telemetry.failures import located

NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:93, unhandled system error (run with NCCL_DEBUG=INFO for details)\nncclSystemError: System call failed.\nLast error:\n"
ABORT = "terminate called after throwing an instance of 'std::runtime_error'\n  what():  "


def raised_in(places, last_line, rank=1):
    frames = "".join(
        f'  File "/opt/{place.split(":")[0]}", line 9, in {place.split(":")[1]}\n    go()\n' for place in places.split()
    )
    return traceback(frames + last_line, rank)


LOADING = "megatron/training/checkpointing.py:load_checkpoint torch/nn/module.py:load"
VERDICTS = {
    "oom": (traceback(OOM, 5) + torchrun_failed(5, 1), "gpu_out_of_memory", FATAL, 5),
    "after an echo": (traceback(GLOO, 4) + traceback(OOM, 5), "gpu_out_of_memory", FATAL, 5),
    "unrecognised": (traceback(GLOO, 4) + traceback("KeyError: 'x'", 5) + torchrun_failed(4, 1), "unrecognised", UNKNOWN, 5),
    "oddly named": (traceback("data.BadShard: 7", 5), "unrecognised", UNKNOWN, 5),
    "killed": (traceback(GLOO, 4) + torchrun_failed(5, -9), "rank_killed", FAULT, 5),
    "killed, not listed first": (traceback(GLOO, 4) + torchrun_failed(4, 1) + "  exitcode  : -9 (pid: 92)\n", "rank_killed", FAULT, None),
    "segfault": (torchrun_failed(5, -11), "rank_crashed", FAULT, 5),
    "segfault on the way out": (traceback(GLOO, 5) + torchrun_failed(5, -11), "peer_connection_lost", PEER_FAILED, 5),
    "abort after a timeout": (watchdog(5) + torchrun_failed(5, -6), "collective_timeout", PEER_FAILED, 5),
    "sibling killed by torchrun": (traceback(GLOO, 5) + torchrun_failed(5, 1, sibling_code=-9), "peer_connection_lost", PEER_FAILED, 5),
    "silent exit": (traceback(GLOO, 4) + torchrun_failed(5, 7), "unrecognised", UNKNOWN, 5),
    "straight after a warning": (BANNER + traceback(NO_MODULE) + torchrun_failed(0, 1), "missing_module", FATAL, None),
    "import with a fallback": (chained(NO_MODULE, "context", "KeyError: 'x'"), "unrecognised", UNKNOWN, 0),
    "wrapped import": (chained(NO_MODULE, "cause", "ValueError: no recipe"), "missing_module", FATAL, 0),
    "refused token, wrapped as a cache miss": (chained("x.GatedRepoError: 403", "cause", "x.LocalEntryNotFoundError: y"), "hub_token_refused", FATAL, 0),
    "rate limit, wrapped as a cache miss": (chained("x.HfHubHTTPError: 429 Too Many Requests", "cause", "x.LocalEntryNotFoundError: y"), "hub_rate_limited", FAULT, 0),
    "wrapped echo": (chained(GLOO, "cause", "RuntimeError: save failed"), "peer_connection_lost", PEER_FAILED, 0),
    "echo during clean-up": (chained("KeyError: 'x'", "context", GLOO), "unrecognised", UNKNOWN, 0),
    "error during clean-up": (chained(OOM, "context", "KeyError: 'x'"), "gpu_out_of_memory", FATAL, 0),
    "cause on a later line": (traceback("AssertionError: \n  world size (8) is not divisible by total_model_size", 1), "bad_layout", FATAL, 1),
    "coloured, after a progress bar": (f"12%|#\r\x1b[31m{OOM}\x1b[0m\r\n", "gpu_out_of_memory", FATAL, None),
    "srun and --tee": (f" 3: [default1]:[rank13]: {OOM}\n", "gpu_out_of_memory", FATAL, 13),
    "printed import error, then a peer dies": (traceback(NO_MODULE) + traceback(GLOO, 2), "peer_connection_lost", PEER_FAILED, 2),
    "NCCL's last error": (traceback(NCCL + "Cuda failure 2 'out of memory'", 1), "gpu_out_of_memory", FATAL, 1),
    "an echo as NCCL's last error": (traceback(NCCL + "socketProgress: Connection closed by remote peer n7<1>", 1), "peer_connection_lost", PEER_FAILED, 1),
    "wrapped in a message": (traceback(f"hydra.errors.InstantiationException: Error in call: {OOM}", 1), "gpu_out_of_memory", FATAL, 1),
    "wrapped by Ray": (f'ray.exceptions.RayTaskError(RuntimeError): ray::step()\n  File "a.py", line 1, in f\n{GLOO}\n', "peer_connection_lost", PEER_FAILED, None),
    "wrapped by a loader": (traceback("OSError: Caught OSError in DataLoader worker process 0.\nOriginal " + traceback("OSError: [Errno 5] Input/output error"), 1), "storage_error", FAULT, 1),
    "logged": (f"2026-03-04 10:15:00,000 - trainer - ERROR - step failed: {OOM}\n", "gpu_out_of_memory", FATAL, None),
    "logged, and outlived": (f"ERROR:tuner:trial failed: {OOM}\n" + traceback(GLOO, 2), "gpu_out_of_memory", UNKNOWN, None),
    "an optional import that is logged": (f"ERROR:plugins:skipped: {NO_MODULE}\n" + traceback(GLOO, 2), "peer_connection_lost", PEER_FAILED, 2),
    "--tee and torch both mark the rank": (f"[rank0]:[rank8]: {OOM}\n", "gpu_out_of_memory", FATAL, 8),
    "logged by NCCL": ("n:1:2 [3] alloc.h:178 NCCL WARN Cuda failure 'out of memory'\n", "gpu_out_of_memory", FATAL, None),
    "logged, and then killed": ("n:1:2 [3] alloc.h:178 NCCL WARN Cuda failure 'out of memory'\n" + torchrun_failed(5, -9), "rank_killed", FAULT, 5),
    "a warning that CUDA is unusable": ("a.py:1: UserWarning: CUDA initialization: Unexpected error from cudaGetDeviceCount(). Error 803: no\n" + traceback("RuntimeError: Unable to proceed"), "cuda_unavailable", FAULT, None),
    "a kernel's assertion": ("Indexing.cu:1284: select: block: [37,0,0], thread: [92,0,0] Assertion `a < b` failed.\n", "cuda_kernel_error", FAULT, None),
    "aborted": (ABORT + "CUDA error: out of memory\n", "gpu_out_of_memory", FATAL, None),
    "aborted on the way out": (traceback(GLOO, 2) + ABORT + "Should never been called\n", "peer_connection_lost", PEER_FAILED, 2),
    "a trap after DeepEP's timeout": ("DeepEP timeout check failed: 0\n" + traceback("RuntimeError: CUDA error: unspecified launch failure", 2), "expert_exchange_timeout", PEER_FAILED, None),
    "in a configuration check": (raised_in("megatron/training/arguments.py:validate_args", "AssertionError"), "bad_configuration", FATAL, 1),
    "below a configuration check": (raised_in("bridge/training/config.py:validate data.py:fetch", "KeyError: 1"), "unrecognised", UNKNOWN, 1),
    "while loading": (raised_in(LOADING, "KeyError: 'optimizer'"), "checkpoint_mismatch", FATAL, 1),
    "a cut file while loading": (raised_in(LOADING, "EOFError: Ran out of input"), "checkpoint_unreadable", FAULT, 1),
    "a mount while loading": (raised_in(LOADING, "OSError: [Errno 70] Communication error"), "unrecognised", UNKNOWN, 1),
    "a GPU while loading": (raised_in(LOADING, "RuntimeError: CUDA error: something new"), "unrecognised", UNKNOWN, 1),
    "a collective while loading": (raised_in(LOADING + " torch/distributed/distributed_c10d.py:barrier", "RuntimeError: no"), "unrecognised", UNKNOWN, 1),
    "while building the data": (raised_in("megatron/core/datasets/gpt_dataset.py:__init__", "IndexError: 7"), "dataset_unusable", FATAL, 1),
}  # fmt: skip
PREFIXES = [
    "node02: ", "alpha: ", "[1,3]<stderr>:", "(Worker pid=77, ip=192.0.2.1) ", " 12: ", "trainer-1  | ", "  ",
    "Mar  4 10:15:00 n7 train[12]: ", "2026-03-04T10:15:00.1Z stderr F ", "[pod/run-0-7-abcde/workload] 2026-03-04T10:15:00Z ",
    "ERROR 2026-03-04T10:15:00.1Z [resource.labels.containerName: workload] ",
]  # fmt: skip


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("name", ["oom", "killed", "in a configuration check", "NCCL's last error", "wrapped import"])
@pytest.mark.parametrize("ranked", [True, False])
def test_any_prefix_is_learnt_from_the_log(prefix, name, ranked):
    text = VERDICTS[name][0] if ranked else re.sub(r"\[rank\d+\]: ", "", VERDICTS[name][0])
    plain, prefixed = (
        scanned("".join(each + line for line in text.splitlines(True))).verdict() for each in ("", prefix)
    )
    assert prefixed == plain


def test_hosts_that_print_at_once_keep_their_own_frames():
    checking = raised_in("arguments.py:validate_args", "WARNING: slow", None).splitlines(True)
    text = "".join(
        f"n1: {a}n2: {b}"
        for a, b in zip(checking, raised_in("a.py:f", "KeyError: 1", None).splitlines(True), strict=True)
    )
    assert scanned(text).verdict().cause == "unrecognised"


def test_a_place_says_nothing_after_the_first_step():
    scanner = scanned()
    scanner.progressed()
    scanner.feed(VERDICTS["while loading"][0].encode(), T0)
    assert scanner.verdict().kind == UNKNOWN


def test_an_unknown_last_error_is_what_is_quoted():
    assert (
        scanned(traceback(NCCL + "Bootstrap : no socket interface found", 1)).verdict().evidence.startswith("Bootstrap")
    )


@pytest.mark.parametrize("name", VERDICTS)
@pytest.mark.parametrize("by_line", [False, True])
def test_verdict(name, by_line):
    text, *expected = VERDICTS[name]
    verdict = scanned(*([line + "\n" for line in text.split("\n")] if by_line else [text])).verdict()
    assert [verdict.cause, verdict.kind, verdict.rank] == expected


def test_interleaved_tracebacks_keep_their_ranks():
    pairs = zip(traceback(GLOO, 4).splitlines(True), traceback("data.BadShard: 7", 5).splitlines(True), strict=True)
    verdict = scanned("".join(a + b for a, b in pairs)).verdict()
    assert (verdict.evidence, verdict.rank) == ("data.BadShard: 7", 5)


def test_a_rank_that_exits_without_a_traceback_is_quoted():
    assert (
        scanned("ERROR: shard 7 is corrupt\n" + torchrun_failed(5, 3)).verdict().evidence == "ERROR: shard 7 is corrupt"
    )


def test_harmless_start_up_lines_do_not_hide_an_echo():
    assert scanned(HARMLESS, traceback(GLOO, 3)).verdict().cause == "peer_connection_lost"


def test_an_error_before_a_step_is_forgotten():
    scanner = scanned(traceback(OOM, 1))
    scanner.progressed()
    assert scanner.verdict() is None


def test_an_error_that_a_pod_without_steps_outlived_is_forgotten():
    scanner = scanned(traceback(OOM))
    assert scanner.verdict(now=T0 + 5).kind == FATAL
    assert scanner.verdict(now=T0 + 600) is None
    scanner.feed(traceback(GLOO).encode(), T0 + 600)
    assert scanner.verdict().kind == PEER_FAILED


def test_the_same_error_counts_again_when_it_returns():
    scanner = scanned(traceback(OOM))
    scanner.feed(traceback(OOM).encode(), T0 + 600)
    assert scanner.verdict().at == T0 + 600


def test_an_uncaught_error_stands_while_its_rank_hangs_on_the_way_out():
    scanner = scanned(traceback(OOM, 1))
    scanner.feed(watchdog(2).encode(), T0 + 600)
    assert scanner.verdict().cause == "gpu_out_of_memory"


def test_an_error_stands_while_torchrun_waits_for_the_other_ranks():
    assert scanned(traceback(OOM) + torchrun_failed(1, 1)).verdict(now=T0 + 600).cause == "gpu_out_of_memory"


def test_pods_ignore_what_only_kubernetes_would_say():
    assert scanned("prompt: resource cpu unavailable in ClusterQueue is an error\n").verdict() is None


def test_the_advice_is_a_command_that_takes_the_node_out():
    failure = located(scanned("RuntimeError: CUDA error: uncorrectable ECC error\n").verdict(), "pod-7", "gke-a4x-7")
    assert (failure.pod, failure.node) == ("pod-7", "gke-a4x-7")
    assert "`pilothouse nodes quarantine gke-a4x-7`" in failure.advice


def test_memory_is_bounded_in_a_flood_of_errors():
    scanner = Scanner()
    tracemalloc.start()
    for rank in range(1500):
        scanner.feed(f"[rank{rank}]: KeyError: {'x' * 500}\n  exitcode  : 1 (pid: {rank})\n".encode(), T0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2**20
    assert scanner.verdict().rank == 0


PIECES = sorted({line + "\n" for text, *_ in VERDICTS.values() for line in text.split("\n")})


@given(st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=20).map(lambda data: data + b"\n")))
def test_the_verdict_does_not_depend_on_how_output_is_cut(lines):
    whole, cut = Scanner(), Scanner()
    whole._scan(b"".join(lines), T0)  # feed() would hide an exception
    for line in lines:
        cut.feed(line, T0)
    assert whole.suspects(T0) == cut.suspects(T0)
