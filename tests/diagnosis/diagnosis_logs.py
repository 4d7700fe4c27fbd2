"""Log text in the shapes that torch, NCCL and Megatron print."""

# ruff: noqa: E501

from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.telemetry.failures import FailureScanner

T0 = 1_780_000_000.0
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.75 GiB. GPU 1 has a total capacity of 184.00 GiB"
GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.7]:53984"
NO_MODULE = "ModuleNotFoundError: No module named 'deep_ep'"
BANNER = "W0528 20:26:40.883000 7 torch/distributed/run.py:874] *****************************************\n"
HARMLESS = (
    BANNER
    + """\
[W528 20:26:41.1 socket.cpp:755] [c10d] The IPv6 network addresses of (run-0, 6002) cannot be retrieved (gai error: -2 - Name or service not known).
/usr/lib/python3.12/site-packages/modelopt/utils.py:32: UserWarning: Failed to import plugin due to: ModuleNotFoundError("No module named 'apex'")
  warnings.warn(
[NeMo W 2026-05-28 20:26:42 nemo_logging:405] If you see CUDA out of memory, lower the batch size
WARNING:huggingface_hub.utils._http:HTTP Error 429 thrown while requesting HEAD https://huggingface.co/x/config.json
WARNING:megatron.core:Could not import the optional kernels:
Traceback (most recent call last):
  File "/opt/kernels.py", line 3, in <module>
    import deep_ep
ModuleNotFoundError: No module named 'deep_ep'
  error_injection_rate: 0
  distributed_timeout_minutes: 10
  exit_signal_handler: true
gke-a4x-7:88:88 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net-ofi.so: No such file or directory
gke-a4x-7:88:88 [0] NCCL INFO Call to ibv_query_ece failed with error Operation not supported errno 95
gke-a4x-7:88:88 [0] NCCL INFO Using network gIB
[pilothouse] notice: torch.OutOfMemoryError: CUDA out of memory is one of the causes that end a run
"""
)


def step(number, total=50):
    return f" iteration {number:8}/{total:8} | elapsed time per iteration (ms): 62530.0 | lm loss: 1.1E+01 |\n"


def traceback(last_line, rank=None):
    lines = [
        "Traceback (most recent call last):",
        '  File "/opt/train.py", line 9, in <module>',
        "    main()",
        last_line,
    ]
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{line}\n" for line in "\n".join(lines).split("\n"))


def chained(first, link, second, rank=0):
    words = {
        "context": "During handling of the above exception, another exception occurred:",
        "cause": "The above exception was the direct cause of the following exception:",
    }
    return f"{traceback(first, rank)}\n[rank{rank}]: {words[link]}\n\n{traceback(second, rank)}"


def watchdog(rank):
    return (
        f"[rank{rank}]:[E528 20:50:00.1 ProcessGroupNCCL.cpp:685] [Rank {rank}] Watchdog caught collective operation "
        "timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600031 milliseconds\n"
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    )


def torchrun_failed(rank, code, *, sibling_code=-15, clock="20:40:00"):
    """torchrun's last words when `rank` has ended with `code` and it has closed a sibling."""

    def entry(rank, code, pid):
        return (
            f"[0]:\n  host      : localhost\n  rank      : {rank} (local_rank: 1)\n  exitcode  : {code} (pid: {pid})\n"
        )

    return (
        f"W0528 {clock}.197000 7 torch/distributed/elastic/api.py:1028] Sending process 90 closing signal SIGTERM\n"
        f"E0528 {clock}.213000 7 torch/distributed/elastic/api.py:1002] failed (exitcode: {code}) local_rank: 1 (pid: 91)\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + f"run_script.py FAILED\nFailures:\n{entry(rank + 1, sibling_code, 90)}"
        + f"Root Cause (first observed failure):\n{entry(rank, code, 91)}"
    )


def stamped(text, seconds):
    return "".join(f"{timestamp(T0 + seconds)} {line}\n" for line in text.splitlines())


class Scanner(FailureScanner):
    def verdict(self, now=None):
        """The likeliest failure, if there is any."""
        suspects = self.suspects(now)
        return suspects[0].failure if suspects else None


def scanned(*texts):
    scanner = Scanner()
    for text in texts:
        scanner.feed(text.encode(), T0)
    return scanner


def write_logs(folder, logs):
    """One file a pod, named as `kubectl logs POD > POD.log` would."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, text in enumerate(logs):
        (folder / f"{pod_name(index)}.log").write_text(text)
    return folder


def pod_name(index):
    return f"run-workload-0-{index}-x{'bcdfg'[index % 5]}k2z"
