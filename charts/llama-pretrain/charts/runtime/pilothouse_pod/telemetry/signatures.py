"""Every failure that Pilothouse recognises. The pod's supervisor and `pilothouse diagnose` both read this table.

A pattern is searched in a line without its prefixes, and the first match wins. A FATAL failure ends a run for good,
so those patterns start at the beginning of the line: a warning that quotes one does not match. Write a pattern for the
error as it is raised; the scanner also tries it on what another exception, a logger or a C++ abort has wrapped.
"""

# ruff: noqa: E501

import re
from dataclasses import dataclass

from pilothouse_pod.records.artifact_format import FATAL, FAULT, PEER_FAILED
from pilothouse_pod.records.log_lines import BACKGROUND_MISMATCH, LOSS_MISMATCH, PLUGIN_FAILED, SCORING_FAILED

WARNING = "warning"  # a kind that no Failure has: the run goes on, but its owner should know

# Only lines that hold one of these, in any case, are matched at all; that keeps ordinary output cheap. No digits.
TRIGGERS = (
    "error", "exception", "traceback", "fail", "nccl warn", "signal", "killed", "xid", "timeout", "timed out",
    "invalid configuration", "exitcode", "local_rank: ", "using network", "mismatch", "libcuda", "no such file",
    "is not ", "but not ", "no socket", "no module", "too many", "by peer", "could not ", "no nccl_", "is_available",
    'file "', "terminate called", "what():", "fatal", "critical", "nvshmem", "out of memory", "memory pressure", "srun: ",
    "return code",
)  # fmt: skip
CLUSTER_TRIGGERS = (
    "not ready", "allocated", "schedulinggated", "too long", "no more than", "clusterqueue", "exceeds", "pullbackoff",
    "errimage", "invalidimage", "not found", "low on", "find key",
)  # fmt: skip


@dataclass(frozen=True)
class Signature:
    cause: str
    kind: str
    pattern: str
    summary: str
    advice: str  # {node} stands for the node's name
    source: str  # a GitHub thread as OWNER/REPO#NUMBER, or the program that prints the line
    final: bool = False  # the program that prints it always exits
    start_up: bool = False  # harmless if the ranks go on to form their process group
    side_effect: str = ""  # a cause that follows from this one, and is ignored after it

    def matches(self, message: str) -> bool:
        return re.search(self.pattern, message) is not None


QUARANTINE = "`pilothouse nodes quarantine {node}`"
REPORT_NODE = f"If the keeper has not done so already, take the node out with {QUARANTINE}. That command also says how to report the node to Google."
_AVOID = f"If it happens again on the same node, take that node out: {QUARANTINE}."
_PEER = "The cause is on another pod: the one that stopped first, or whose log ends without an error. `pilothouse diagnose` compares the pods' logs to find it."
_SETTING = (
    "Correct the setting or the file that the line names. `pilothouse command RECIPE` prints what the trainer is given."
)
_RAISED = r"^[\w.]*(?:Error|Exception): "
_LAYOUT_WORDS = (
    r"(?:world.size|batch.size|num_layers|layers|num_attention_heads|num_query_groups|num_moe_experts|Sequence length)"
)

# fmt: off
KILLED = Signature(
    "rank_killed", FAULT, r"(?:^|\d )Killed(?:$|\s{2,}|\s+numactl)|numactl.*\bKilled\b|is killed by signal: Killed"
    r"|tasks? [\d,-]+: Killed|exits with return code = -9\b|exited on signal 9\b|terminated with signal SIGKILL"
    r"|Worker unexpectedly exits with a connection error",
    "A process was killed with SIGKILL, most often by the kernel when host memory runs out.",
    "Look for OOMKilled in `kubectl describe pod`. Use fewer data loader workers or less CPU offloading, and check that "
    "numactl does not bind every rank to one socket. " + _AVOID, "NVIDIA-NeMo/Megatron-Bridge#1581")
CRASHED = Signature(
    "rank_crashed", FAULT, r"^Fatal Python error: (?:Segmentation fault|Bus error|Illegal instruction)|Caught signal (?:11|7|4) "
    r"|tasks? [\d,-]+: (?:Segmentation fault|Bus error)|exits with return code = -(?:11|7|4)\b|exited on signal (?:11|7|4)\b"
    r"|terminated with signal SIG(?:SEGV|BUS)|is killed by signal: Segm",
    "A rank crashed in native code.",
    "A bus error (signal 7) most often means that /dev/shm is full: raise volumes.sharedMemorySize. If another kind of crash "
    "happens on a different node each time, suspect the image or the NCCL plugin's version. " + _AVOID, "CPython, UCX, torchrun")
_NO_RESTART = "A restart would fail in the same way, and no node is at fault."
EVERY_RANK = Signature(
    "start_up_error", FATAL, "", "The ranks raised the same error before the first step.",
    f"Correct the code, setting or file that the error names. {_NO_RESTART}", "Pilothouse")
PLUGIN_ERROR = Signature(
    "plugin_error", FATAL, f"^{PLUGIN_FAILED}", "The plugin failed.",
    "No node is at fault. Correct the file, try it with `pilothouse rehearse`, and give it to `pilothouse update` or "
    "`pilothouse deploy` with --set-file training.plugin=FILE.", "Pilothouse", final=True)

IN_LOGS = (
    PLUGIN_ERROR,  # before all others, since its line quotes whatever the plugin said

    # Configuration
    Signature("bad_configuration", FATAL, r"^(?:pilothouse|smoke): invalid configuration: ",
              "The configuration was refused.", _SETTING, "Pilothouse; any trainer's configuration checks", final=True),
    Signature("export_rejected", FATAL, r"^pilothouse: the export failed its check, and is not published: ",
              "The export would not have been the model that was trained. Any earlier export is still in place.",
              "Export an earlier checkpoint, with `pilothouse export RUN --step N`. If every step fails so, the trainer and transformers "
              "compute different models: look at the run's model.* overrides. checks.export=false leaves out the comparison.",
              "Pilothouse", final=True),
    Signature("bad_argument", FATAL,
              r"^[\w./-]+: error: (?:unrecognized arguments|argument |the following arguments|ambiguous option|one of the arg)",
              "The trainer refused its command line.", _SETTING, "argparse"),
    Signature("bad_override", FATAL,
              r"^(?:[\w.]*\.)?(?:OverridesError|OverrideParseException|ConfigCompositionException|Config(?:Attribute|Key)Error)"
              r"(?::|$)|^Could not (?:override|append to config\. An item is already at) '",
              "An override is malformed, or names a key that the trainer does not have.", _SETTING, "Hydra, Megatron-Bridge"),
    Signature("bad_layout", FATAL,
              rf"^(?:Assertion|Value|Runtime)Error: .{{0,120}}{_LAYOUT_WORDS}.{{0,200}}(?:(?:not|be) divisible|must be a multiple)"
              r"|^AssertionError: \d+ is not divisible by \d+$|^\s*world size \(\d+\) is not divisible by total_model_size",
              "The parallel layout does not divide the model, the batch or the GPUs.",
              "`pilothouse plan RECIPE` shows which rule is broken, and layouts that fit. Set one in training.parallelism.", "Megatron-Core"),
    Signature("missing_preset", FATAL,
              r"^ValueError: (?:Failed to get (?:config from module_name|recipe builder)|No flat perf recipe found)",
              "The image has no preset for this model, GPU and precision.",
              "Use the workload.image that the recipe names, or another training.variant.", "Megatron-Bridge"),
    Signature("missing_entry_point", FATAL, r"^\S*python[\d.]*: can't open file .*\[Errno 2\]",
              "The training script is not in the image.", "Check workload.image, or set training.entrypoint.", "CPython"),
    Signature("missing_module", FATAL, r"^(?:ModuleNotFoundError|\S*python[\d.]*): No module named ",
              "A Python module is not in the image.",
              "Use a workload.image that has it. Pods do not install packages.", "CPython", start_up=True),
    Signature("nccl_too_old", FATAL, r"^(?:Import|OS)Error: .*undefined symbol: nccl",
              "The image needs a newer NCCL than the network plugin brings.",
              "Raise network.gibVersion to v1.1.2 for the 26.06 image, or set network.nccl=image.", "gIB release notes", start_up=True),
    Signature("garbled_collective", PEER_FAILED, _RAISED + r"CUDA out of memory\. Tried to allocate (?:more than 1EB|\d{5,}\.\d+ GiB)",
              "A rank tried to allocate an absurd size, which a collective that had failed left it with.", _PEER, "NVIDIA/nccl#1284"),
    Signature("gpu_out_of_memory", FATAL,
              r"^(?:torch\.(?:cuda\.)?)?(?:OutOfMemory|Runtime|Accelerator)Error: CUDA (?:error: )?out of memory"
              r"|^Cuda failure (?:2 )?'out of memory'|^Failed to CUDA calloc"
              rf"|{_RAISED}.*(?:(?i:cuda(?:\]:| error:| failure(?: 2)?)? '?out of memory)|CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY)",
              "A GPU ran out of memory.",
              "Lower training.microBatchSize, raise training.parallelism.tp, pp or cp, or recompute activations; "
              "`pilothouse plan RECIPE` estimates the peak. Loading a checkpoint can need more than training did.", "NVIDIA-NeMo/Megatron-Bridge#3500"),
    Signature("hub_token_refused", FATAL,
              r"^[\w.]*(?:GatedRepoError|LocalTokenNotFoundError)(?::|$)|^OSError: You are trying to access a gated repo"
              r"|^[\w.]*(?:HfHubHTTP|RepositoryNotFound)Error: .{0,80}\b40[13] (?:Client Error|Unauthorized|Forbidden)"
              r"|^[\w.]*HTTPError: (?:40[13] Client Error.*huggingface\.co|Invalid user token)",
              "Hugging Face refused the token, or there was none.",
              "Accept the model's licence with the token's account, and name the token's Secret in workload.hfTokenSecret.",
              "huggingface_hub, transformers"),
    Signature("checkpoint_mismatch", FATAL,
              _RAISED + r"(?:Global shape mismatch for|Error\(s\) in loading state_dict|Missing key in checkpoint state_dict"
              r"|Size mismatch between saved|loaded state dict (?:contains|has) a|.{0,80}value from checkpoint \(.*is not equal"
              r"|OptimizerParamScheduler: class input value)",
              "The checkpoint does not fit this model or its settings.",
              "Use the model and the settings that the checkpoint was saved with, or start from another training.checkpoint.folder or "
              f"training.checkpoint.loadFrom. {_NO_RESTART}", "Megatron-Core, PyTorch"),
    Signature("checkpoint_wrong", FATAL, f"^{LOSS_MISMATCH}",
              "A checkpoint does not hold the model that was trained, so more training would be lost too.",
              "Its checksums hold, so the trainer saved or loaded it wrongly. Try another workload.image, or drop overrides of the model "
              "and the optimizer. checks.checkpoints=false trains regardless.", "Pilothouse", final=True),
    Signature("background_save_wrong", FAULT, f"^{BACKGROUND_MISMATCH}",
              "A checkpoint that was saved in the background does not hold the model that was trained.",
              "The run goes back to the one before, and waits for each save from now on. No node is at fault.", "Pilothouse", final=True),
    Signature("dataset_index_missing", FATAL, r"^FileNotFoundError: .*_(?:index|idx)\.npy",
              "A rank cannot find the dataset's index, which rank 0 builds: their nodes do not share its folder.",
              "Put training.data.indexFolder (Megatron's data cache path) on storage that every node mounts.", "Megatron-Core"),
    Signature("dataset_unusable", FATAL,
              r"^AssertionError: (?:One or both of the \.idx and \.bin files|bad header, cannot read|.{0,60}no samples? (?:left )?to consume)",
              "The dataset could not be built.",
              f"Check the files of training.data, and that they were made with this tokenizer. {_NO_RESTART}", "Megatron-Core"),

    # The NCCL plugin and the driver
    Signature("nccl_plugin_missing", FAULT, r"network (?:gIB|FasTrak) not found|Failed to initialize any NET plugin",
              "NCCL was told to use the network plugin, and it did not load.",
              "Check that network.gibVersion or network.pluginVersion suits the platform, that NCCL_NET_PLUGIN names no other plugin, and "
              "that LD_LIBRARY_PATH keeps the folders of NCCL_PLUGIN_PATH.", "AI-Hypercomputer/gpu-recipes#5, NCCL"),
    Signature("tcpxo_daemon_down", FAULT, r"Timeout: RxDM not ready on",
              "The TCPXO plugin cannot reach its daemon.",
              "Read the log of the pod's container tcpxo-daemon, and check that network.pluginVersion and "
              "network.daemonVersion were released together. " + _AVOID, "google/nccl-plugin-gpudirect-tcpxo"),
    Signature("network_unproven", FAULT, r"^smoke: the \w+ check failed: NCCL used Socket",
              "NCCL fell back to TCP sockets, which are many times slower between nodes.",
              "Check network.mode, and the plugin's version: the pod needs the node's GPU NICs.", "the smoke engine"),
    Signature("nccl_setting_refused", FAULT, r"NCCL/NET \(shim\).*mismatch enforced",
              "An NCCL variable differs from the value that the network plugin enforces.",
              "Remove that variable from network.ncclSettings and workload.envs.", "NVIDIA/aicr#422"),
    Signature("nccl_tuner_unset", FAULT, r"No NCCL_TUNER_CONFIG_PATH provided",
              "The gIB tuner was given no configuration file.",
              "Set network.ncclTunerConfig to a file in /usr/local/gib/configs, or raise network.gibVersion.", "gIB"),
    Signature("cuda_unavailable", FAULT,
              r"cannot find -l:?(?:lib)?cuda\b|libcuda\.so(?:\.1)?:? cannot (?:open|found)|Found no NVIDIA driver"
              r"|No CUDA GPUs are available|no GPUs found|driver version is insufficient|CUDA driver initialization failed"
              r"|torch\.cuda\.is_available\(\)(?: is|:| =|=| returned)? ?[Ff]alse"
              r"|error from cudaGetDeviceCount|system not yet initialized|unsupported display driver|CUDA_ERROR_SYSTEM_"
              r"|forward compatibility was attempted|CUDA unknown error - this may|no CUDA-capable device is detected"
              r"|Driver/library version mismatch",
              "CUDA cannot find a usable driver or GPU.",
              "Error 802 means that the node's fabric manager is not up, and 803 or 804 that the driver does not suit the "
              "image. On GKE the driver is in /usr/local/nvidia/lib64: keep that on LD_LIBRARY_PATH and LIBRARY_PATH. " + _AVOID,
              "keras-team/kinetic#269, llm-d/llm-d#1063, CUDA"),

    # GPUs and NVLink
    Signature("imex_channel_missing", FAULT, r"MNNVL \(cliqueSize \d+\) is available but not|Cuda failure 800\b",
              "NVLink between nodes does not work, because the pod has no usable IMEX channel.",
              "`pilothouse doctor` checks the ComputeDomain driver; the pod needs a device in "
              "/dev/nvidia-caps-imex-channels. " + _AVOID, "NVIDIA/nccl#1925"),
    Signature("nvls_failed", FAULT, r"Failed to bind NVLink SHARP|nvls\.cc:\d+ NCCL WARN Cuda failure(?!.*out of memory)",
              "NCCL could not set up NVLink SHARP (NVLS), most often because the node's NVSwitch or fabric manager is faulty.",
              "Set NCCL_NVLS_ENABLE=0 to train without it, which is slower. " + _AVOID, "NCCL"),
    Signature("xid_side_effect", PEER_FAILED, r"Xid.*caused by previous Xid|NVRM: Xid \(PCI:[^)]*\): 45\b",
              "The driver stopped a process after an earlier GPU fault.",
              "Find the first Xid in the node's kernel log.", "NVIDIA/open-gpu-kernel-modules#1150"),
    Signature("nvlink_nonfatal", WARNING, r"NVRM: Xid \(PCI:[^)]*\): (?:14[4-9]|150)\b.*\bNon-?[Ff]atal\b",
              "An NVLink had an error that the driver calls non-fatal.",
              "Nothing, unless the run slows down or fails on that node.", "leptonai/gpud#1174"),
    Signature("nvlink_fault", FAULT,
              r"NVRM: Xid \(PCI:[^)]*\): (?:74|14[4-9]|150)\b|uncorrectable NVLink error|NVLINK_UNCORRECTABLE",
              "An NVLink failed.", REPORT_NODE,
              "NVIDIA/open-gpu-kernel-modules#1150"),
    Signature("gpu_contained_error", FAULT,
              r"CUDA_ERROR_CONTAINED|cudaErrorContained|Invalid access of peer GPU memory over nvlink",
              "A GPU reported a hardware error. If all the GPUs of a rack do so at once, suspect the rack's NVLink switch.",
              "Report the node, or its rack, for repair. " + _AVOID, "marin-community/marin#8934"),
    Signature("gpu_fault", FAULT,
              r"NVRM: Xid \(PCI:[^)]*\): (?:48|64|79|9[45]|119|120|140)\b|uncorrectable ECC error|fallen off the bus"
              r"|CUDA-capable device\(s\) is/are busy or unavailable",
              "A GPU failed.", REPORT_NODE, "NVIDIA driver"),
    Signature("cuda_launch_failure", FAULT, r"(?:Cuda failure (?:\d+ )?'|CUDA error: )unspecified launch failure",
              "A GPU kernel was aborted. On A4X this is seen when two jobs' IMEX domains share a rack.",
              "Check whether another job runs in the rack, and that each has a ComputeDomain of its own. " + _AVOID,
              "kubernetes-sigs/dra-driver-nvidia-gpu#957"),
    Signature("cuda_kernel_error", FAULT,
              r"(?i:cuda (?:error|failure):? (?:\d+ )?'?)(?:an illegal (?:memory access|instruction)|misaligned address|unknown error"
              r"|device-side assert|the launch timed out)|CUBLAS_STATUS_EXECUTION_FAILED|CUDA_ERROR_ILLEGAL_"
              r"|thread: \[[\d,]+\] Assertion ",
              "A GPU kernel failed.",
              "If it happens again at the same step or on other nodes, the cause is the code or the data, such as a token beyond the "
              "vocabulary; CUDA_LAUNCH_BLOCKING=1 finds the line. " + _AVOID, "CUDA"),
    Signature("loss_not_finite", FAULT, _RAISED + r".*(?:found (?:NaN|Inf) in local|Unexpected result (?:nan|-?inf))",
              "The loss or a gradient is not a number.",
              "If it happens again at the same step, lower the learning rate or raise the precision. " + _AVOID, "Megatron-Core"),

    # Network, storage and the host
    Signature("rdma_fault", FAULT,
              r"NET/g?IB ?:.{0,200}(?:port error|(?:device|catastrophic|QP|CQ|work queue) (?:fatal )?error|async fatal event|a fatal error)"
              # Statuses 5, 12 and 13 (flushed, and retries used up) are what a peer's death looks like.
              r"|NET/g?IB ?: Got (?:completion|CQE).* with (?:error |status[= ])(?:\w+\()?(?!(?:0|5|12|13)\b)\d+\b"
              r"|Call to ibv_\w+ failed",
              "An RDMA network interface failed.", _AVOID, "NCCL, libibverbs"),
    Signature("nvshmem_failed", FAULT, r"(?i:nvshmem).*: (?:non-zero status: -?\d+|NULL value) ",
              "NVSHMEM, which DeepEP sends through, could not set up its transport.",
              "It needs GPU-initiated RDMA (IBGDA), and the right NIC and GID index. Or use another expert dispatcher, "
              "which does not need NVSHMEM. " + _AVOID, "NVSHMEM", start_up=True),
    Signature("port_in_use", FAULT, r"(?:Error: |\[c10d\] ).*(?:EADDRINUSE|failed to listen.*[Aa]ddress already in use)",
              "Another process on the node holds the rendezvous port.", "Set another network.masterPort.", "PyTorch"),
    Signature("rendezvous_on_localhost", FAULT, r"No socket on \(localhost, 0\) is listening yet",
              "torchrun waits for a rendezvous on port 0, where nothing is listening.",
              'In your launcher, pass --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT".',
              "NVIDIA-NeMo/Run#292", start_up=True),
    Signature("mount_lost", FAULT, r"^(?!.*(?:[Ss]ocket|gloo|c10d|NCCL)).*Transport endpoint is not connected",
              "A bucket mount died, usually because its gcsfuse sidecar ran out of memory.",
              "Read the log of the gke-gcsfuse-sidecar container. It should have no memory limit (the chart sets "
              'gke-gcsfuse/memory-limit: "0"); check that no LimitRange adds one.', "GoogleCloudPlatform/gcs-fuse-csi-driver#50"),
    Signature("too_many_open_files", FAULT, r"Too many open files",
              "A process ran out of file descriptors, or renamed a folder with too many objects inside a bucket mount.",
              "For a path in a mount, use a hierarchical bucket or raise rename-dir-limit in the mount options.",
              "GoogleCloudPlatform/gcsfuse#644"),
    Signature("shared_memory_full", FAULT,
              r"insufficient shared memory|Error while (?:creating|attaching to) shared memory segment|is killed by signal: Bus error"
              r"|unable to (?:write to|resize) file </torch_|unable to allocate shared memory|/dev/shm/.*No space left"
              r"|No space left.*/dev/shm/",
              "/dev/shm is full.", "Raise volumes.sharedMemorySize.", "PyTorch, NCCL"),
    Signature("storage_full", FAULT,
              r"(?i:error|fail).{0,400}(?:No space left on device|Disk quota exceeded)"
              # All that torch.save says of it.
              rf"|{_RAISED}.*(?:PytorchStreamWriter failed writing|inline_container\.cc:\d+\] \. unexpected pos)",
              "A file could not be written, most often because its volume is full.",
              "Free or enlarge the volume, or keep fewer checkpoints (training.checkpoint.keep). A bucket mount stages "
              "each file on the node's disk first.", "Linux, PyTorch"),
    Signature("checkpoint_unreadable", FAULT,
              _RAISED + r".*(?:PytorchStreamReader failed|[Ii]nvalid magic number|pickle data was truncated|invalid load key)"
              r"|^[\w.]*ChecksumError: the |^[\w.]*UnpicklingError: (?:Weights only load failed\. In PyTorch|Unsupported operand)",
              "A file of the checkpoint is damaged.",
              "If this run saved it, it is moved to set-aside/, and a restart loads the one before. `pilothouse checkpoints` lists the checkpoints.",
              "PyTorch"),
    Signature("storage_error", FAULT, r"(?i:error|fail).{0,400}(?:Stale file handle|Input/output error|Read-only file system)",
              "A volume refused a read or a write.",
              "For a bucket, check that the pod's service account has roles/storage.objectUser, and that no other run "
              "writes to the same folder.", "GCS FUSE semantics"),
    Signature("host_out_of_memory", FAULT,
              r"^MemoryError\b|Error.*(?:\[Errno 12\]|DefaultCPUAllocator: can't allocate|std::bad_alloc)|Out of memory: Killed process"
              r"|killed due to (?:memory pressure|the node running low on memory)",
              "The node ran out of host memory.", "Use fewer data loader workers or less CPU offloading.", "CPython, PyTorch, Linux, Ray"),
    Signature("hub_rate_limited", FAULT,
              r"(?:HfHubHTTPError|huggingface\.co).*\b429 (?:Client Error|Too Many)|\b429\b.*huggingface\.co",
              "Hugging Face is rate-limiting the run.",
              "Give a token (workload.hfTokenSecret), or keep the files on a volume and set HF_HOME and HF_HUB_OFFLINE=1 "
              "in workload.envs.", "NVIDIA-NeMo/Megatron-Bridge#2086"),
    Signature("hub_unreachable", FAULT, _RAISED + r".*(?:couldn't connect to|Max retries exceeded).*huggingface\.co"
              r"|^[\w.]*Error: HTTPSConnectionPool\(host='huggingface\.co'|^[\w.]*LocalEntryNotFoundError",
              "Hugging Face cannot be reached, and the files are not cached.",
              "Give the nodes access to the internet, or keep the files on a volume and set HF_HOME in workload.envs.", "transformers"),
    KILLED,
    CRASHED,

    # What a pod prints when it fails only because a peer did
    Signature("dns_not_resolved", PEER_FAILED, r"gai error: -[23]\b",
              "The first pod's name did not resolve.",
              "If that pod was running, check the cluster's DNS and network.clusterDomain; otherwise find out why it did "
              "not start.", "kubernetes-sigs/jobset#603", start_up=True),
    Signature("collective_timeout", PEER_FAILED,
              r"Watchdog caught collective operation timeout|watchdog got stuck|Timed out waiting \d+ms for (?:send|recv)"
              r"|[Oo]bserved flight recorder dump signal|Received a dump signal|failure detected by watchdog"
              r"|Some NCCL operations have failed or timed out|Exception \(either an error or timeout\) detected by watchdog",
              "A collective timed out: some rank stopped taking part.", _PEER, "marin-community/marin#8934"),
    Signature("expert_exchange_timeout", PEER_FAILED,
              r"(?i:(?:Deep|Hybrid)[-_ ]?EP|nvshmem\w*)\b(?![/.]).{0,80}\b(?i:timeout|timed out)\b(?![:=] ?\d+$)|timeout \(dispatch CPU\)",
              "The exchange of tokens between experts timed out: some rank stopped taking part.", _PEER, "DeepEP, NVSHMEM",
              side_effect="cuda_launch_failure"),  # the kernel that waited ends with a trap
    Signature("peer_connection_lost", PEER_FAILED,
              r"Connection (?:closed|reset) by (?:remote )?peer|ncclRemoteError|remote process exited or there was a network"
              r"|NCCL communicator was aborted|NET/g?IB ?: Got (?:completion|CQE)|NCCL WARN.*(?:Connection refused|[Cc]onnection abort)"
              r"|gloo/transport.*(?:Broken pipe|Connection refused|[Ss]ocket (?:unexpectedly )?closed|(?:Read|Write) (?:error|timeout))"
              r"|Gloo connectFullMesh failed",
              "The connection to another rank was lost.", _PEER, "Gloo, NCCL"),
    Signature("rendezvous_timeout", PEER_FAILED,
              r"Rendezvous(?:Timeout|Connection|Closed)Error|client socket has (?:timed out|failed to connect to any)"
              r"|Timed out after \d+ seconds waiting for clients|DistStoreError|[Ww]ait timeout after \d+ms|Socket Timeout",
              "Not every node reached the rendezvous.",
              "Look for a pod that started late or never. If every pod timed out, including node 0, then no pod ran torchrun's store: give "
              "torchrun --master-addr and --node-rank, not --rdzv-backend c10d, and restart pods together.",
              "pytorch/pytorch#73380, kubeflow/trainer#2000"),
    Signature("store_lost", PEER_FAILED,
              r'"should dump" flag on TCPStore|DistNetworkError|\[c10d\] (?:recv|send)\w+ failed|TCPStore.*(?:shut down|Broken pipe)',
              "The connection to torch's store, which runs on the first node, was lost.", _PEER, "NVIDIA-NeMo/Megatron-Bridge#1581"),
    Signature("shutdown_cut_short", PEER_FAILED, r"Unable to shutdown process .*forcefully exiting",
              "torchrun killed a rank that was still stopping, which cuts short any checkpoint it was saving.",
              "Allow more time with TORCH_ELASTIC_SHUTDOWN_TIMEOUT and the pod's grace period; in train mode the chart "
              "derives both from the step time.", "pytorch/pytorch#119856"),
    Signature("terminated", PEER_FAILED,
              r"Received (?:Signals\.SIG\w+|\d+) death signal|SignalException: Process \d+ got signal|^KeyboardInterrupt"
              r"|Sending process \d+ closing signal|is killed by signal: Terminated",
              "The ranks were told to stop.",
              "If no pod failed, the run was preempted, evicted or deleted; `pilothouse status` says which.", "torchrun"),

    # After all others, since its line quotes an error that may name a fault of the hardware
    Signature("scoring_failed", FAULT, f"^{SCORING_FAILED}",
              "The forward pass that validates, or tests the run's checkpoints, failed.",
              "The traceback is in the pod's files/ folder. After two such attempts in a row, the run goes on without that pass.",
              "Pilothouse", final=True),

    # The run goes on
    Signature("socket_fallback", WARNING, r"NCCL INFO Using network Socket\b",
              "NCCL fell back from its plugin to TCP sockets, which are many times slower between nodes.",
              "Check network.gibVersion or network.pluginVersion, and network.mode: the plugin must be in NCCL_PLUGIN_PATH, and the "
              "pod needs the node's GPU NICs.", "Google's NCCL log guide"),
    Signature("gib_not_used", WARNING, r"NCCL INFO Using network IB\b",
              "NCCL uses its own RDMA transport, not gIB.",
              "Check network.gibVersion, and that LD_LIBRARY_PATH keeps /usr/local/gib/lib64.", "Google's NCCL log guide"),
    Signature("nccl_setting_differs", WARNING, r"mismatch recommended",
              "An NCCL variable differs from the value that the network plugin recommends.",
              "Unless you meant it, remove it from network.ncclSettings and workload.envs.", "NVIDIA/aicr#422"),
)

# What Kubernetes, Kueue and JobSet say in conditions and events. A trainer never prints these, so pods skip them.
IN_CLUSTER = (
    Signature("device_class_unmapped", FATAL, r"is not mapped in DRA configuration",
              "Kueue will never admit the run: it has no mapping for a device class that the pods claim.",
              "An administrator must add the class to Kueue's deviceClassMappings and give it quota (docs/administer/cluster.md).",
              "kubernetes-sigs/kueue#10504"),
    Signature("resource_not_in_queue", FATAL, r"resource \S+ unavailable in ClusterQueue",
              "The pods request a resource that the ClusterQueue does not cover.",
              "Drop that request, or have it added to the queue's coveredResources.", "AI-Hypercomputer/xpk#603"),
    Signature("name_too_long", FATAL, r"JobSet name is too long|must be no more than 63 characters",
              "The pods' names would be longer than 63 characters.", "Use a shorter release name.", "kubernetes-sigs/jobset#408"),
    Signature("pods_gated", FAULT, r"\bSchedulingGated\b",
              "Kueue has not placed some pods. It never will if the slice size does not divide the pod count.",
              "Make kueue.x-k8s.io/podset-slice-size divide the number of nodes, or leave it to the chart.",
              "kubernetes-sigs/kueue#15277", start_up=True),
    Signature("imex_channel_held", FAULT, r"already allocated by claim",
              "The node's IMEX channel is still held for a pod that is gone.",
              f"Have the DRA driver's pod on that node restarted, or take the node out: {QUARANTINE}.",
              "kubernetes-sigs/dra-driver-nvidia-gpu#1162"),
    Signature("compute_domain_not_ready", FAULT, r"current node not ready in ComputeDomain",
              "The node has not joined the run's ComputeDomain. That is normal for a minute or two.",
              f"If it lasts, take the node out: {QUARANTINE}.",
              "kubernetes-sigs/dra-driver-nvidia-gpu#1162", start_up=True),
    Signature("dra_driver_missing", FAULT, r"DRA driver \S+ is not registered|Failed to prepare dynamic resources",
              "The node's DRA driver did not prepare the pod's devices.",
              "`pilothouse doctor` checks the driver. Also check that the nodes run the control plane's version. " + _AVOID,
              "kubernetes-sigs/dra-driver-nvidia-gpu#814", start_up=True),
    Signature("mount_refused", FATAL, r"MountVolume\.SetUp failed.*code = (?:Unauthenticated|PermissionDenied)",
              "The bucket did not accept the pod's identity.",
              "`pilothouse doctor` with the run's values prints the grant of roles/storage.objectUser that "
              "workload.serviceAccountName needs.",
              "GoogleCloudPlatform/gcs-fuse-csi-driver#56", start_up=True),
    Signature("mount_failed", FAULT, r"MountVolume\.\w+ failed|Unable to attach or mount volumes",
              "A volume does not mount.", "Check the bucket or claim that the line names; `pilothouse doctor` checks the "
              "driver and the claims.", "kubelet", start_up=True),
    Signature("ephemeral_storage_full", FAULT,
              r"ephemeral local storage usage exceeds the total limit|low on resource: ephemeral-storage",
              "The pod was evicted for using too much local disk, often for files that gcsfuse was staging.",
              'The sidecar should have no limit (the chart sets gke-gcsfuse/ephemeral-storage-limit: "0"); check that no '
              "LimitRange adds one, and that the node's disk has room.",
              "substratusai/runbooks#92"),
    Signature("container_out_of_memory", FAULT, r"\bOOMKilled\b|low on resource: memory",
              "The kernel or the kubelet stopped the container for using too much host memory.",
              "Use fewer data loader workers or less CPU offloading; files in /dev/shm count too.", "kubelet"),
    Signature("image_not_pulled", FAULT, r"\b(?:ErrImagePull|ImagePullBackOff|InvalidImageName|Failed to pull image)\b",
              "An image cannot be pulled.",
              "Check its name (workload.image, network.gibVersion), that it is built for the node's CPU, and "
              "workload.imagePullSecrets.", "kubelet", start_up=True),
    Signature("secret_missing", FATAL, r'secret "[^"]+" not found|couldn\'t find key \S+ in Secret',
              "A Secret that the pod needs is missing, or lacks the key.",
              "Create it in the release's namespace; the pod then starts by itself.", "kubelet", start_up=True),
)
# fmt: on

SIGNATURES = IN_LOGS + IN_CLUSTER


# Causes that end a run which has not got going. After good steps, it has shown that its settings can work.
FATAL_AT_FIRST = {each.cause for each in (*IN_LOGS, EVERY_RANK) if each.kind == FATAL} - {"checkpoint_wrong"}


def named(cause: str) -> Signature:
    return next(signature for signature in SIGNATURES if signature.cause == cause)
