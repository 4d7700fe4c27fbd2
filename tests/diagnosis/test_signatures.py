# ruff: noqa: E501
import re

import pytest
import yaml
from diagnosis_logs import scanned

from pilothouse_pod.records.artifact_format import FATAL
from pilothouse_pod.telemetry import signatures
from support import ROOT
from support.commands import cli

LINES = """\
export_rejected | pilothouse: the export failed its check, and is not published: its checkpoint is damaged
bad_configuration | smoke: invalid configuration: train.stepz is not a key
bad_configuration | pilothouse: invalid configuration: training.entrypoint=/x.py is not in the image
bad_argument | run_script.py: error: unrecognized arguments: --tp 4
bad_override | megatron.bridge.training.utils.omegaconf_utils.OverridesError: Failed to parse Hydra overrides: x
bad_override | hydra.errors.ConfigCompositionException: Could not override 'model.typo'.
bad_override | Could not override 'model.typo'.
bad_layout | RuntimeError: world_size (256) is not divisible by 48
bad_layout | AssertionError: global batch size (30) is not divisible by micro batch size (1) times data parallel size (4)
bad_layout | ValueError: num_attention_heads (128) must be a multiple of tensor_model_parallel_size (3).
bad_layout | AssertionError: num_layers=126 should be divisible by config.pipeline_model_parallel_size=16
bad_layout |         world size (8) is not divisible by total_model_size (model_cfg.tensor_model_parallel_size=3)
missing_preset | ValueError: Failed to get config from module_name='configs.llama'. Tried: A, B.
missing_entry_point | /usr/bin/python3: can't open file '/opt/run_script.py': [Errno 2] No such file or directory
missing_module | ModuleNotFoundError: No module named 'megatron'
missing_module | /usr/bin/python3: No module named torch
nccl_too_old | ImportError: /usr/lib/libtorch_cuda.so: undefined symbol: ncclWaitSignal
garbled_collective | [rank9]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.
gpu_out_of_memory | [rank9]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB
gpu_out_of_memory | RuntimeError: CUDA error: out of memory
gpu_out_of_memory | [rank0]: Cuda failure 2 'out of memory'
hub_token_refused | huggingface_hub.errors.GatedRepoError: 403 Client Error.
hub_token_refused | OSError: You are trying to access a gated repo.
hub_token_refused | huggingface_hub.errors.HfHubHTTPError: 401 Client Error: Unauthorized for url: https://huggingface.co/api
nccl_plugin_missing | n:1:2 [0] net.cc:579 NCCL WARN Error: network gIB not found.
nccl_plugin_missing | n:1:2 [0] plugin/net.cc:389 NCCL WARN Failed to initialize any NET plugin
tcpxo_daemon_down | n:1:2 [0] NCCL WARN Timeout: RxDM not ready on node-1 after 30 seconds: UNAVAILABLE
network_unproven | smoke: the network check failed: NCCL used Socket
nccl_setting_refused | n:1:2 [0] shim.cc:101 NCCL WARN NCCL/NET (shim) mismatch enforced: NCCL_P2P_NVL_CHUNKSIZE=1 (expected 524288)
nccl_tuner_unset | NCCL WARN No NCCL_TUNER_CONFIG_PATH provided. Please populate it
cuda_unavailable | /usr/bin/ld: cannot find -l:libcuda.so.1
cuda_unavailable | torch.cuda.is_available() is False
cuda_unavailable | ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!
imex_channel_missing | NCCL WARN MNNVL (cliqueSize 8) is available but not working on this system.
imex_channel_missing | transport/p2p.cc:277 NCCL WARN Cuda failure 800 'operation not permitted'
xid_side_effect | [9.1] NVRM: Xid (PCI:0008:01:00): 45, pid=7, channel 0x4 caused by previous Xid 149
nvlink_nonfatal | [9.0] NVRM: Xid (PCI:0008:01:00): 145, RLW_RXPIPE Nonfatal XC0 i0 Link 00
nvlink_fault | [9.0] NVRM: Xid (PCI:0008:01:00): 149, NETIR_LINK_EVT Fatal
nvlink_fault | RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution
gpu_contained_error | failed to synchronize the stream: CUDA_ERROR_CONTAINED
gpu_fault | NVRM: Xid (PCI:0008:01:00): 79, GPU has fallen off the bus.
gpu_fault | torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered
cuda_launch_failure | NCCL WARN Cuda failure 'unspecified launch failure'
loss_not_finite | RuntimeError: Rank 7, iteration 9: Unexpected result nan (message='found NaN in local forward loss calculation')
rdma_fault | NCCL WARN NET/IB : mlx5_1:1 Got async event : port error
port_in_use | torch.distributed.DistNetworkError: The server socket has failed to listen. code: -98, name: EADDRINUSE
rendezvous_on_localhost | [I socket.cpp:884] [c10d - trace] No socket on (localhost, 0) is listening yet, will retry.
mount_lost | OSError: [Errno 107] Transport endpoint is not connected: '/gcs/run'
mount_lost | tee: /gcs/log.txt: Transport endpoint is not connected
too_many_open_files | mv: cannot move '/gcs/a' to '/gcs/b': Too many open files
shared_memory_full | ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).
storage_full | OSError: [Errno 28] No space left on device
storage_full | ERROR:saver:could not write /c/7: No space left on device
checkpoint_mismatch | RuntimeError: Error(s) in loading state_dict for GPTModel:
checkpoint_mismatch | AssertionError: num_layers value from checkpoint (32) is not equal to the input argument value (24).
dataset_index_missing | FileNotFoundError: [Errno 2] No such file or directory: '/data/cache/43d5_doc_idx.npy'
dataset_unusable | AssertionError: One or both of the .idx and .bin files cannot be found at the path prefix /data/a
gpu_out_of_memory | RuntimeError: common/util/cuda.cpp:9 in function alloc: CUDA Error: out of memory
gpu_out_of_memory | RuntimeError: Triton Error [CUDA]: out of memory
cuda_unavailable | RuntimeError: Error 803: system has unsupported display driver / cuda driver combination
cuda_unavailable | n:1:2 [0] init.cc:1 NCCL WARN Cuda failure 802 'system not yet initialized'
cuda_kernel_error | torch.AcceleratorError: CUDA error: an illegal memory access was encountered
nvls_failed | n:1:2 [0] transport/nvls.cc:254 NCCL WARN Cuda failure 1 'invalid argument'
nvshmem_failed | /src/nvshmem/transport/ibgda/ibgda.cpp:2966: non-zero status: 7 create DCT share err.
rdma_fault | n:1:2 [0] NCCL WARN NET/IB: Got completion from peer 192.0.2.8<1> with status=10 opcode=0 len=0 vendor err 136
rdma_fault | n:1:2 [0] NCCL WARN NET/IB: Got completion from peer 192.0.2.8<1> with status=IBV_WC_LOC_PROT_ERR(4) opcode=0
rdma_fault | n:1:2 [0] NCCL WARN NET/IB : mlx5_0:1 async fatal event on QP (0x7f): local access violation work queue error
peer_connection_lost | n:1:2 [0] NCCL WARN NET/IB : Got completion from peer 192.0.2.8<1> with error 5, opcode 0, len 0, vendor err 249
peer_connection_lost | n:1:2 [0] NCCL WARN NET/IB: Got completion from peer 192.0.2.8<1> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=0
expert_exchange_timeout | DeepEP timeout check failed: rank = 0, thread = 7, value = 1024
expert_exchange_timeout | NVSHMEM ERROR: timeout in nvshmem_barrier while waiting for PE 9
shared_memory_full | RuntimeError: unable to write to file </torch_77_1>: No space left on device (28)
shared_memory_full | RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error.
host_out_of_memory | (raylet) node_manager.cc:3069: 1 Workers (tasks / actors) killed due to memory pressure (OOM)
rank_killed | [2026-03-04 10:15:00,000] [ERROR] [launch.py:325:sigkill_handler] ['python'] exits with return code = -9
rank_crashed | mpirun noticed that process rank 3 with PID 0 on node n7 exited on signal 11 (Segmentation fault).
storage_full | RuntimeError: [enforce fail at inline_container.cc:664] . unexpected pos 2048 vs 1942
checkpoint_unreadable | RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory
checkpoint_unreadable | pilothouse_pod.checkpoints.checksums.ChecksumError: the 1,577 bytes at 0 of /c/iter_0000008/__0_0.distcp are not those that were saved
checkpoint_wrong | pilothouse: loss mismatch: /c/iter_0000005 does not give back the loss that was stored with it
background_save_wrong | pilothouse: loss mismatch after a background save: /c/iter_0000005 does not give back the loss
scoring_failed | pilothouse: scoring failed: OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB
plugin_error | pilothouse: the plugin failed: [rank 3] plugin.py, line 7, in f: RuntimeError: CUDA error: uncorrectable ECC error encountered
gpu_fault | pilothouse: scoring failed: AcceleratorError: CUDA error: uncorrectable ECC error encountered
storage_error | OSError: [Errno 116] Stale file handle
host_out_of_memory | MemoryError
hub_rate_limited | huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests for url: https://huggingface.co/x
hub_unreachable | OSError: We couldn't connect to 'https://huggingface.co' to load the files
rank_killed | bash: line 1: 4242 Killed                  numactl --cpunodebind=0 --membind=0 python run_script.py
rank_crashed | Fatal Python error: Segmentation fault
dns_not_resolved | [W1 socket.cpp:755] [c10d] The IPv6 network addresses of (a, 1) cannot be retrieved (gai error: -2 - Name or service not known).
collective_timeout | [rank3]:[E1 ProcessGroupNCCL.cpp:685] [Rank 3] Watchdog caught collective operation timeout: WorkNCCL
peer_connection_lost | RuntimeError: [gloo/transport/tcp/pair.cc:537] Read error [10.0.0.1]:5: Connection reset by peer.
peer_connection_lost | ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.
rendezvous_timeout | torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError
rendezvous_timeout | torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 63/64 clients joined.
store_lost | [rank1]:[W1 ProcessGroupNCCL.cpp:1] Failed to check the "should dump" flag on TCPStore, with error: Broken pipe
shutdown_cut_short | W0528 api.py:919] Unable to shutdown process 9 via Signals.SIGTERM, forcefully exiting via Signals.SIGKILL
terminated | W0528 api.py:719] Received 15 death signal, shutting down workers
socket_fallback | n:1:2 [0] NCCL INFO Using network Socket
gib_not_used | gke-a4x-7:1:2 [0] NCCL INFO Using network IB
nccl_setting_differs | NCCL WARN NCCL/NET (shim) mismatch recommended: NCCL_IB_TC=0 (expected 52)
device_class_unmapped | DeviceClass compute-domain-default-channel.nvidia.com is not mapped in DRA configuration for podset w
resource_not_in_queue | couldn't assign flavors to pod set w: resource cpu unavailable in ClusterQueue
name_too_long | admission webhook denied the request: JobSet name is too long, pod names generated will exceed 63 characters
name_too_long | metadata.labels: Invalid value: "x": must be no more than 63 characters
pods_gated | run-workload-0-63-abcde   0/1   SchedulingGated   0   2h
imex_channel_held | Warning  FailedPrepareDynamicResources  Failed to prepare dynamic resources: channel 0 already allocated by claim 1f
compute_domain_not_ready | Failed to prepare dynamic resources: current node not ready in ComputeDomain
dra_driver_missing | DRA driver compute-domain.nvidia.com is not registered
mount_refused | Warning  FailedMount  MountVolume.SetUp failed for volume "gcs-0" : rpc error: code = Unauthenticated desc = x
mount_failed | MountVolume.SetUp failed for volume "gcs-0" : rpc error: code = NotFound
ephemeral_storage_full | Warning  Evicted  Pod ephemeral local storage usage exceeds the total limit of containers 5Gi.
container_out_of_memory |       Reason:       OOMKilled
image_not_pulled | run-workload-0-0-abcde   0/1   ImagePullBackOff   0   9m
secret_missing | Error: secret "hf" not found
"""
CASES = [line.split(" | ", 1) for line in LINES.splitlines()]


def test_every_signature_has_a_line_here():
    assert sorted({cause for cause, _ in CASES}) == sorted(signature.cause for signature in signatures.SIGNATURES)


@pytest.mark.parametrize(("cause", "line"), CASES)
def test_signature_is_found_quoted_and_advised_on(tmp_path, cause, line):
    (tmp_path / "pod.log").write_text(f"starting\n{line}\n")
    result = cli("diagnose", tmp_path, "--json").json
    if signatures.named(cause).kind == signatures.WARNING:
        assert result["cause"] is None
        (result,) = result["warnings"]
    assert (result["cause"], result["line"]) == (cause, 2)
    assert result["evidence"] in line
    assert result["advice"]
    assert "{node}" not in result["advice"]


@pytest.mark.parametrize("line", [line for cause, line in CASES if signatures.named(cause).kind == FATAL])
@pytest.mark.parametrize(
    "prefix", ["WARNING:root:retrying after ", "x.py:3: UserWarning: ", "sample text: ", "[pilothouse] "]
)
def test_a_line_that_only_quotes_a_fatal_error_never_ends_a_run(prefix, line):
    verdict = scanned(prefix + re.sub(r"^\[rank\d+\]: ", "", line) + "\n").verdict()
    assert verdict is None or verdict.kind != FATAL


def test_triggers_have_no_digits_or_capitals_which_the_scanner_removes():
    assert not re.search(r"[0-9A-Z]", "".join(signatures.TRIGGERS + signatures.CLUSTER_TRIGGERS))


def test_advice_names_only_values_that_exist():
    values = yaml.safe_load((ROOT / "charts/llama-pretrain/values.yaml").read_text())
    advice = " ".join(signature.advice for signature in signatures.SIGNATURES)
    keys = re.findall(r"\b(?:workload|training|network|volumes)(?:\.\w+)+|avoidNodes", advice)
    assert len(keys) > 20
    for key in keys:
        tree = values
        for part in key.split("."):
            assert part in tree, key
            tree = tree[part]


def test_the_manual_lists_every_cause():
    page = (ROOT / "docs/operate/diagnose.md").read_text()
    assert [signature.cause for signature in signatures.SIGNATURES if f"`{signature.cause}`" not in page] == []
