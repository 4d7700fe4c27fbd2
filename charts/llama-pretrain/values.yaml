# With no other values this is the headline run: Llama 3.1 405B in MXFP8 on 256 GB200 GPUs.
#
# A value that is null is not set, and takes the default that its comment gives. The <kind> after it is its type.
# `make generate` builds values.schema.json and docs/reference/values.md from this file, and writes the `training`
# section from the table in charts/runtime/pilothouse_pod/spec/settings.py.

# Machine type: a4x, a4x-max, a4, a3ultra, a3mega or local. GPU names such as GB200 work too.
platform: a4x  # <text>
# Set by `pilothouse run`: the pods are processes on one machine, with its disks and no network plugin.
embedded: null  # <bool>
# Set by the command: where relative paths start, on platform local and in `pilothouse run`.
workingFolder: null  # <path>
# Set by `pilothouse plan`, so that it can estimate a run that the engine cannot build.
estimating: null  # <bool>
# Set by `pilothouse tune`: a benchmark that takes train mode's configuration.
trial: null  # <bool>
# Set by the command: JSON of what the run's folders say, such as the batch that it began with. Pods look for themselves.
known: null  # <text>
# Set by `pilothouse update`: the Kueue Workload that holds the run's nodes for its new JobSet.
prebuiltWorkload: null  # <dns-name>
# Set by the chart in a phase's values: its place in the programme.
phase: null  # <object>
# Set by the command: by a phase's name, values such as those above that hold for this release of it alone.
ofPhases: null  # <object>
# A programme. Each entry has a name, and training and workload values that are laid over the top level's. It starts
# from the phase in `from`, by default the one before. `inherit` is schedule, optimizer or weights.
phases: null  # <phases>
# Kueue LocalQueue. Without one, pods are scheduled one by one and with no regard to racks.
queue: null  # <dns-name>
# Kueue WorkloadPriorityClass.
priority: null  # <dns-name>
# Whose run this is. Only the same owner goes on in its checkpoint folder. Default: the namespace.
owner: null  # <text>
# Labels for every object of the run, its Jobs and pods included.
labels: null  # <labels>
# Annotations for the same objects.
annotations: null  # <labels>

# What to train. The preset is NVIDIA's tuning for the model, task, platform, precision and variant.
training:
  # The trainer: bridge (Megatron-Bridge), nemo2, smoke (a small Llama in plain torch), custom (your workload_launcher alone) or probe (only tests the nodes).
  engine: bridge  # <bridge|nemo2|smoke|custom|probe>
  # benchmark runs NVIDIA's preset as published. train saves and restarts, starts from the library's safe settings, and takes only speed from the preset. Default: benchmark.
  mode: null  # <benchmark|train>
  # A model's name, as `pilothouse recipes` shows it. Default: llama31_405b, or tiny_llama on the smoke engine.
  model: null  # <text>
  # The text of a Hugging Face config.json, given with --set-file. It replaces model.
  modelConfig: null  # <text>
  # Hugging Face weights to start from: a name on the Hub, or a folder on a mount. Or random. Default: random weights, or in a fine-tune the model's own.
  weights: null  # <text>
  # Run the Python code that comes with a Hugging Face model or tokenizer. Default: false.
  trustRemoteCode: null  # <bool>
  # Pre-training, a fine-tune of all weights, a fine-tune of an adapter, or preference tuning (bridge only).
  task: pretrain  # <pretrain|sft|lora|dpo>
  # bf16, fp8_cs, fp8_mx, fp8_sc, nvfp4, fp8_ds (nemo2 only) or fp32 (smoke only). Default: fp8_mx; bf16 on nemo2, for dpo or with modelConfig; fp32 on smoke.
  precision: null  # <text>
  # Which of NVIDIA's presets to take, where a model has several. Default: v2, else v1, else the unnamed one.
  variant: null  # <text>
  # Another path for run_script.py, such as your own checkout on a mount. Default: the image's.
  entrypoint: null  # <path>
  # The text of a Python file, given with --set-file. It may define configure, callbacks and forward_step.
  plugin: null  # <text>
  # Where Megatron-Bridge's configuration starts: NVIDIA's run_script.py, or the library's defaults. Default: script for a benchmark with a preset, or with entrypoint; else library.
  configSource: null  # <script|library>
  # preset keeps the numerics that NVIDIA tuned for speed. safe takes the library's, such as FP32 gradients. Default: safe in train mode, else preset.
  numerics: null  # <preset|safe>
  # How many steps to train. Default: 50, or 20 on the smoke engine.
  steps: null  # <count>
  # How many tokens to train on, such as 500M or 2T, in place of steps.
  tokens: null  # <text>
  # How many passes a fine-tune makes over data.chat, in place of steps. Default: 2 in train mode, or 1 for dpo, if neither steps nor tokens is set.
  epochs: null  # <number>
  # The seed of the first weights, of dropout and of the data's order. Default: the trainer's.
  seed: null  # <whole>
  # How long the rate of wsd falls, at the end of this run or phase: tokens such as 100B, or a share such as 0.2. With 1 it falls from the start. Default: a tenth of the schedule.
  decay: null  # <text>
  # How the learning rate moves after the warm-up. wsd holds the peak, and then falls in a straight line. Default: wsd with decay; else cosine, or constant on the smoke engine.
  schedule: null  # <cosine|linear|wsd|constant>
  # Sequences in one step. In dpo each pair is two. Default: in train mode what suits the model and the length; else the preset's, scaled with workload.gpus.
  globalBatchSize: null  # <count>
  # Sequences in one forward pass. Default: the preset's, or 2 for dpo.
  microBatchSize: null  # <count>
  # Tokens in one sequence, for the model and the data alike. Default: the preset's.
  sequenceLength: null  # <count>
  # The peak learning rate. Default: in train mode what suits the model, the task and the length; else the trainer's.
  learningRate: null  # <number>
  # The learning rate at the end of the decay. Default: in pre-training a tenth of learningRate; else the trainer's.
  minLearningRate: null  # <number>
  # Steps over which the learning rate rises to its peak. Default: 10 in a benchmark; in train mode 1% of the steps, 3% in a fine-tune or 10% in dpo, at most 2000.
  warmupSteps: null  # <whole>
  # AdamW's weight decay, on everything but biases and norms. Default: the trainer's: 0.033 on Megatron-Bridge.
  weightDecay: null  # <number>
  # Another RoPE than the model's own, as for a longer context. The export's config has it.
  rope:
    # The base of its frequencies, which a config.json calls rope_theta. Default: the model's.
    base: null  # <number>
    # Scale it with YaRN, for a context this many times as long. 1 turns the model's own scaling off. Default: the model's scaling.
    yarnFactor: null  # <number>
    # The sequence length before that scaling. A yarnFactor above 1 needs it.
    originalLength: null  # <count>
  # How the model is split over the GPUs. The data-parallel size is what remains of them.
  parallelism:
    # Tensor parallel size. Default: the preset's.
    tp: null  # <count>
    # Pipeline parallel size. Default: the preset's.
    pp: null  # <count>
    # Context parallel size. Default: the preset's.
    cp: null  # <count>
    # Virtual stages on each pipeline rank. 1 turns interleaving off. Default: the preset's.
    vp: null  # <count-or-none>
    # Expert parallel size. Default: the preset's.
    ep: null  # <count>
    # Tensor parallel size inside the experts. Default: the preset's, else tp.
    etp: null  # <count>
    # Sequence parallelism. Default: on when tp is above 1.
    sequence: null  # <bool>
    # A Megatron pipeline layout string, such as "Et*4|(t*4|)*14tmL". Default: the preset's, else an even split.
    layout: null  # <text>
  # CUDA graphs: true, false, or an implementation (transformer_engine, local or full_iteration). Default: the preset's.
  cudaGraphs: null  # <bool-or-text>
  # What the graphs capture, such as [attn, mlp]. Default: the preset's.
  cudaGraphScope: null  # <words>
  # Megatron FSDP. It turns the preset's CUDA graphs off. Default: the preset's.
  fsdp: null  # <bool>
  # Register buffers with NCCL beforehand. Default: the preset's.
  userBuffers: null  # <bool>
  # Refused when true: SHARP needs InfiniBand switches, which GKE does not have. Default: false.
  sharp: null  # <bool>
  # Computing activations again to save memory: whole layers or named modules, but not both.
  recompute:
    # Layers of each stage to recompute in full. 0 turns the preset's off. Default: the preset's.
    layers: null  # <whole>
    # Modules to recompute in every layer, such as [mlp, core_attn]. [] turns the preset's off. Default: the preset's.
    modules: null  # <words>
  # Layers whose activations wait in the node's memory. 0 turns the preset's off. Default: the preset's.
  offloadLayers: null  # <whole>
  # How tokens travel to the experts of a mixture-of-experts model.
  moe:
    # What carries tokens to their experts. Default: the preset's.
    dispatcher: null  # <alltoall|deepep|hybridep>
    # Overlap the experts' all-to-all with computation. Default: the preset's.
    overlap: null  # <bool>
  # Use kernels that repeat bit for bit, at a cost in speed. Default: false.
  deterministic: null  # <bool>
  # Have the trainer write its configuration to the artifact folder, and exit. Default: false.
  dryRun: null  # <bool>
  # What to train on. With nothing here, pre-training makes up mock data and a fine-tune takes SQuAD.
  data:
    # Text for pre-training: files, folders, patterns or hf://datasets/ORG/NAME. A weight may come before each.
    raw: null  # <list>
    # Conversations for a fine-tune, or pairs for dpo: files, folders, patterns or hf://datasets/ORG/NAME.
    chat: null  # <list>
    # The field of raw's records that holds the text. Default: text.
    textField: null  # <text>
    # The token that ends each document of raw, or its id. Default: the tokenizer's end of text, and not a chat model's end of turn.
    separator: null  # <text>
    # stream reads each document once before any twice, and goes on where it was after any change. megatron shuffles over the whole run, as Megatron-LM does. Default: stream in train mode, unless the run began in the other order.
    order: null  # <stream|megatron>
    # In pre-training, keep attention within each document. Default: false.
    maskDocuments: null  # <bool>
    # The share of chat, or of a stream's text, that is kept for validation. Default: 0.05 of chat; 0.001 of text, if the run validates on it.
    heldOut: null  # <number>
    # Leave out up to this many bad records of raw or chat, and name them. One more ends the run. Default: 0.
    maxBadRecords: null  # <whole>
    # How many pods tokenise raw or chat. Default: 1.
    pods: null  # <count>
    # Prefixes of Megatron's .bin and .idx files on a mount. A weight may come before each.
    paths: null  # <list>
    # A shared, writable folder for the index of Megatron's order. Default: data-index/ in the checkpoint folder, else in the artifact folder.
    indexFolder: null  # <path>
    # A Hugging Face name, or a folder or SentencePiece .model file on a mount. Default: that of the weights.
    tokenizer: null  # <text>
    # Let train mode run on mock data, for a rehearsal. Default: false.
    allowMock: null  # <bool>
  # The loss on held-out data. It is on in train mode with real data, and whenever one of these is set.
  validation:
    # Steps between validations. 0 turns them off. Default: a tenth of the steps, at most 1000.
    interval: null  # <whole>
    # Global batches in each validation. On bridge, it bounds the tokens that are scored of the sources. Default: one for every 50 steps of the interval, from 1 to 10; in dpo enough for 500 pairs.
    batches: null  # <whole>
    # Prefixes of .bin and .idx files to validate on, written like data.paths. Default: what data.heldOut holds out.
    paths: null  # <list>
    # More to validate on, as name: [files, folders or patterns] of text or chat. Each set gets its own loss.
    sets: null  # <lists>
  # Checkpoints. Saving is on in train mode, and whenever folder or interval is set.
  checkpoint:
    # Where to save and resume, on a bucket or PVC. Default: checkpoints/ in the artifact folder.
    folder: null  # <path>
    # Steps between saves. Default: the interval that loses least to saves and faults, and at least ten saves in a run.
    interval: null  # <count>
    # How many of the newest checkpoints to keep: at least 2, or -1 for all. Unless you set it, a long run also keeps a few from the last day. Default: 3.
    keep: null  # <integer>
    # Also keep the first checkpoint at or after each multiple of this step.
    keepEvery: null  # <count>
    # Write checkpoints in the background. Default: on in train mode, unless with FSDP.
    async: null  # <bool>
    # Go back to this step, once, and set newer checkpoints aside. While folder is empty, it is the step of loadFrom to load. Default: the newest.
    step: null  # <count>
    # Change it to go back to the same step again. `pilothouse rollback` sets it.
    rollbackId: null  # <text>
    # Set it to something new to go on, once, with other data, seed, batch or length. `pilothouse update` sets it.
    changeId: null  # <text>
    # Steps whose batches are passed over, such as "1200-1260 1300".
    skipSteps: null  # <words>
    # Go on in a folder that holds another owner's checkpoints. Default: false.
    takeOver: null  # <bool>
    # Save so that Megatron-Bridge without Pilothouse can resume under another TP or PP, which is slower. nemo2 and smoke always do. Default: false.
    reshardable: null  # <bool>
    # Another run's checkpoint folder, or one iter_N in it. The run resumes from there until it has saved.
    loadFrom: null  # <path>
    # What to take from loadFrom: the weights; those and the optimizer; or those and the schedule's position. With weights, the steps count from 1 again. Default: schedule.
    inherit: null  # <schedule|optimizer|weights>
    # Count steps, tokens, epochs and decay from the step of loadFrom, and go on at its rate. `pilothouse branch` sets it. Default: false.
    branch: null  # <bool>
    # A checkpoint whose weights to start from, without its optimizer. It replaces the import stage.
    pretrained: null  # <path>
  # The stages before training, which import weights and prepare data. Pre-training may have them too.
  finetune:
    # A shared folder for the imported model and the prepared data. Default: workload.nemoHome, else finetune/ (prepared/ in pre-training) in the artifact folder.
    folder: null  # <path>
    # The same as training.weights, for fine-tunes.
    source: null  # <text>
    # Run the import stage. Default: on, unless checkpoint.pretrained is set.
    import: null  # <bool>
    # Run the data stage. Default: true.
    prepareData: null  # <bool>
    # Run the training. With false only the model and the data are prepared. Default: true.
    train: null  # <bool>
    # Leave out the import and data stages, because they have run. Default: false.
    prepared: null  # <bool>
  # Preference tuning, with task dpo.
  dpo:
    # How closely the model is held to the weights that it starts from. Default: 0.1.
    beta: null  # <number>
    # Train an adapter, and not all the weights. Default: false.
    lora: null  # <bool>
  # A Hugging Face model from the last checkpoint, written by a stage after training.
  export:
    # Run the export stage. Default: on whenever folder or merge is set.
    enabled: null  # <bool>
    # Where to write the model, on a bucket or PVC. Default: export/ in the artifact folder.
    folder: null  # <text>
    # After LoRA, write a whole model and not an adapter. Default: only if PEFT could not load the adapter, or would not stop at the end of its answers.
    merge: null  # <bool>
    # Export the mean of these checkpoints: steps, or paths on a mount. `pilothouse export --average` sets it.
    average: null  # <list>
    # The checkpoint to export. 0 is the weights that the run started from. `pilothouse export --step` sets it. Default: the last.
    step: null  # <whole>
  # Benchmark scores of each milestone and of the last checkpoint, from lm-eval in a job of its own.
  evaluation:
    # lm-eval's names of tasks or groups, such as [hellaswag, mmlu].
    tasks: null  # <words>
    # A folder on a mount with your own task files.
    taskFolder: null  # <text>
    # Also score the first checkpoint at or after each multiple of these steps, or of tokens such as 50B.
    every: null  # <text>
    # Another run's folder, as gs://… or on a mount. Falling clearly behind it at equal tokens raises an alert.
    reference: null  # <text>
  # Profiles, written to the artifact folder.
  profile:
    # Profile with Nsight Systems. Default: false.
    nsys: null  # <bool>
    # Profile with the PyTorch profiler. Default: false.
    pytorch: null  # <bool>
    # Take a snapshot of CUDA's memory. Default: false.
    memory: null  # <bool>
    # Profiling begins after this step, also on a resumed run. Default: 5.
    startStep: null  # <whole>
    # The last step to profile. Default: one after startStep.
    endStep: null  # <count>
    # The ranks to profile. Default: [0].
    ranks: null  # <words>
  # Write TensorBoard events to the artifact folder. Default: false.
  tensorboard: null  # <bool>
  # Weights & Biases. It is on when project is set, and takes its key from workload.wandbKeySecret.
  wandb:
    # The project.
    project: null  # <text>
    # The run's name. Default: the release's name, and for a benchmark its layout.
    name: null  # <text>
    # The team or user. Default: that of the key.
    entity: null  # <text>

# The pods.
workload:
  # GPUs in all: whole nodes, or fewer than one node holds. Default: the preset's (256 for the headline run).
  gpus: null  # <count>
  # Ranks per pod. Only platform local can change it. Default: the GPUs of one node.
  gpusPerNode: null  # <count>
  # Training image. Default: nvcr.io/nvidia/nemo:26.06.01, or :26.12 for dpo, or :25.09 on the nemo2 engine.
  image: null  # <text>
  # Names of Secrets for pulling the image.
  imagePullSecrets: null  # <words>
  # The launcher's first arguments, one word each.
  defaultArguments: []  # <list>
  # The launcher's further arguments, one word each; for the built-in engines, overrides such as optimizer.lr=1e-4.
  arguments: []  # <list>
  # Environment variables, which beat every other source. Entries with a null value are skipped. Kubernetes replaces
  # $(NAME) with an earlier variable, and $$ with $. A value that looks like a credential goes to a Secret.
  envs: []  # <envs>
  # Secret that holds a Hugging Face token, as NAME or NAME/KEY. The default key is "token".
  hfTokenSecret: null  # <secret>
  # A Hugging Face token, which the chart puts in a Secret. Helm keeps a copy, so prefer hfTokenSecret.
  hfToken: null  # <text>
  # Secret that holds a Weights & Biases key, as NAME or NAME/KEY.
  wandbKeySecret: null  # <secret>
  # A Weights & Biases key, kept like hfToken.
  wandbKey: null  # <text>
  # NEMO_HOME: a folder on a mount where NeMo keeps models and datasets.
  nemoHome: null  # <path>
  # End the run after this long: 4h, 1h30m, 04:00:00, 2-00:00:00, or seconds. Default: no limit.
  timeLimit: null  # <duration>
  # Restarts allowed after faults; evictions do not count. Default: 0 in a benchmark; in train mode no limit, while the run makes progress.
  max_workload_restarts: null  # <whole>
  # Kubernetes service account, whose identity reaches the buckets. Default: the namespace's default one.
  serviceAccountName: null  # <dns-name>
  # The pods' PriorityClass.
  priorityClassName: null  # <dns-name>
  # Run the container privileged. Default: yes on the host network and on a4x-max.
  privileged: null  # <bool>
  # Further requests and limits. Kueue admits only resources that the ClusterQueue covers.
  resources: null  # <object>
  # Merged with the top-level nodeSelector. Where both set a label, this one counts.
  nodeSelector: null  # <labels>
  # File name for workload_config. Default: workload-configuration.
  configFile: null  # <file-name>
  # Folder for workload_config and run_script_config. Default: /workload/configs.
  configPath: null  # <path>
  # File name for run_script_config. Default: run_script.py.
  runScript: null  # <file-name>
  # Another image for the GCS FUSE sidecar.
  gcsSidecarImage: null  # <text>
  # Another image for the Parallelstore sidecar.
  psSidecarImage: null  # <text>

# A launcher script, given with --set-file. Default: the chart's launcher.sh.
workload_launcher: null  # <text>
# A file for your launcher, given with --set-file.
workload_config: null  # <text>
# A second file for your launcher, given with --set-file.
run_script_config: null  # <text>

# Where logs and results go. A workload.envs entry named ARTIFACT_DIR does the same as folder.
artifacts:
  # BUCKET or gs://BUCKET/PREFIX. The chart mounts it and writes to PREFIX/RELEASE.
  bucket: null  # <text>
  # A folder on one of the mounts, instead of bucket.
  folder: null  # <path>
  # Time between uploads of a growing log. Default: 30s, or 1s on platform local.
  publishEvery: null  # <duration>

# Storage.
volumes:
  # Mount gcsMounts. When false each becomes an empty scratch folder.
  gcsVolumes: true  # <bool>
  # Buckets to mount: bucketName, mountPath, and optionally mountOptions, readOnly and volumeAttributes.
  gcsMounts: []  # <gcs-mounts>
  # On the host network, reach buckets as the pod's service account and not the node's. Needs GKE 1.33.3.
  gcsPodIdentity: true  # <bool>
  # Attributes for every bucket's volume, such as skipCSIBucketAccessCheck. A mount's volumeAttributes beat them.
  gcsAttributes: null  # <labels>
  # Claims to mount: claimName, mountPath, and optionally readOnly.
  pvcMounts: []  # <pvc-mounts>
  # Further mounts in short form, SOURCE:PATH or SOURCE:PATH:ro. SOURCE is gs://BUCKET[/PREFIX], a PVC's name or a node's path.
  mounts: null  # <list>
  # Inject the Parallelstore sidecar.
  psVolumes: false  # <bool>
  # Where to mount the node's local SSD.
  ssdMountPath: null  # <path>
  # Size of /dev/shm.
  sharedMemorySize: 250Gi  # <quantity>

# GPU networking. The cluster decides which mode works.
network:
  # host, multinic (GKE's interface annotations) or dra (DRANET). Default: host; dra on a4x-max; multinic on a3mega; none of them for part of a node.
  mode: null  # <host|multinic|dra>
  # The gpu-recipes switch: true is mode host; false is multinic, or dra on a4x-max. Default: as mode says.
  hostNetwork: null  # <bool>
  # Share the node's IPC namespace.
  hostIPC: null  # <bool>
  # In mode multinic, the networks of eth0, eth1 and so on. Default: default, gvnic-1 and rdma-N; on a3mega, default and vpc1 to vpc8.
  subnetworks: null  # <words>
  # Image of the gIB NCCL plugin, or none for a training image that has it. Default: v1.1.2 for the platform.
  gibVersion: null  # <text>
  # On a3mega, image or version of the TCPXO plugin, or none for the one that Google's DaemonSet put on the node. Default: v1.0.15.
  pluginVersion: null  # <text>
  # On a3mega, image or version of the TCPXO daemon that goes with it. Default: v1.0.21.
  daemonVersion: null  # <text>
  # On a3mega, which NCCL an older TCPXO plugin installs, such as 221.
  ncclBuildType: null  # <count>
  # Whose NCCL library trains. Default: the plugin's; on a3mega the image's, if that needs a newer one.
  nccl: null  # <plugin|image>
  # Path of the NCCL tuner's config, or auto to leave it to the plugin. Default: the platform's.
  ncclTunerConfig: null  # <text>
  # NCCL variables. They beat the plugin's script and lose to workload.envs.
  ncclSettings: []  # <envs>
  # Interface for NCCL's and Gloo's sockets. Default: eth0, or lo on platform local.
  socketInterface: null  # <text>
  # Port of torchrun's rendezvous. The supervisors talk on the next one.
  masterPort: 6002  # <port>
  # The cluster's DNS suffix.
  clusterDomain: cluster.local  # <dns-name>
  # The pods' dnsConfig, for a cluster whose DNS does not answer the host network.
  dnsConfig:
    # Addresses to ask in place of the cluster's, such as that of the Service kube-dns-upstream.
    nameservers: null  # <words>
    # Search domains. Default: the cluster's three.
    searches: null  # <words>
    # Resolver options, each with a name and perhaps a value. Default: ndots 5.
    options: null  # <objects>

# Kueue's topology-aware scheduling.
tasSettings:
  # Kueue pod annotations. Default: one block if possible, and on A4X slices of up to 18 nodes, each in one rack.
  topologyRequest: null  # <labels>
# Which kind of nodes to run on.
capacity:
  # reservation, spot or flex-start. Default: reservation if one is named, else any node.
  type: null  # <reservation|spot|flex-start>
  # The reservation's name, without its project or block.
  reservation: null  # <text>
  # The flex-start node pool's --max-run-duration. The run saves before it ends. Default: dwsSettings.maxRunDurationSeconds, else 7 days.
  lease: null  # <duration>
# Queued flex-start capacity.
dwsSettings:
  # The lease to ask for.
  maxRunDurationSeconds: null  # <count>

# Node labels to require, beside the platform's accelerator.
nodeSelector: null  # <labels>
# Run only in these node pools.
targetNodepools: null  # <words>
# Run only on these nodes.
targetNodes: null  # <words>
# Never run on these nodes.
avoidNodes: null  # <words>
# A Kubernetes affinity. The three lists above are added to each of its node terms.
affinity: null  # <object>
# Further tolerations.
tolerations: null  # <objects>

# Time from SIGTERM to SIGKILL. Default: 60, or with checkpoints enough for two steps and a save.
terminationGracePeriodSeconds: null  # <count>
# Surviving faults.
resilience:
  # Restart a run whose steps have stopped. Default: on, except for the custom engine.
  watchdog: null  # <bool>
  # Time allowed for rank 0's name to resolve.
  dnsTimeout: 15m  # <duration>
  # Time allowed before the first step.
  startupTimeout: 45m  # <duration>
  # Least time allowed between steps. Slow steps get five times the longest recent one.
  stepTimeout: 5m  # <duration>
  # Time allowed for a save, and reserved for one on preemption. Slow saves get three times the longest seen.
  saveTimeout: 15m  # <duration>
  # Expected time of one step, for the grace period and the interval between saves. Default: estimated from the model.
  stepTime: null  # <duration>
  # Stop once this many attempts in a row have failed without a new checkpoint.
  maxAttemptsWithoutProgress: 3  # <count>
  # alert records a loss spike. rollback also goes back from one that lasts, skips its batches if it comes again, and drops an outlying gradient. Default: rollback in train mode's pre-training, else alert.
  onLossSpike: null  # <alert|rollback>
  # Stop after this many rollbacks that have not helped. Default: 6.
  maxRollbacks: null  # <count>
  # Have NVIDIA's resiliency extension time each GPU's kernels and name the slow ones, this often. Megatron-Bridge only.
  stragglerReport: null  # <duration>

# The pod that exports and scores checkpoints for training.evaluation. With neither nodePool nor queue, it waits until all training has ended.
evaluator:
  # A pool of GPU nodes in which to score at once. Its GPUs must be of another kind than the run's, unless targetNodepools keeps the run out of it.
  nodePool: null  # <dns-name>
  # A Kueue LocalQueue, not the run's, in which to score at once, on nodes that the run cannot use. Default: none with nodePool, else the run's.
  queue: null  # <dns-name>
  # GPUs of one node. Default: the fewest that hold the model. Those of another pool or queue count as 80 GB each.
  gpus: null  # <count>
  # Set by `pilothouse evaluate`: the arguments of a release that does nothing but score.
  arguments: null  # <list>
# The small pod that starts each stage in turn, and the evaluator. A run of one stage with no benchmarks has none.
controller:
  # Any image with Python 3.10 or newer. Default: python:3.12-slim.
  image: null  # <text>
# Messages about restarts, failures, success, stalls, slowdowns, loss spikes and node swaps.
notify:
  # Secret that holds a Slack or Google Chat webhook's URL, as NAME or NAME/KEY. The default key is "url".
  webhookSecret: null  # <secret>
# Prometheus metrics, which pod 0 serves at /metrics.
metrics:
  # Serve them. Default: on whenever port or podMonitoring is set.
  enabled: null  # <bool>
  # The port to serve them on. Default: two above network.masterPort.
  port: null  # <port>
  # Add a PodMonitoring and alert Rules, for Google's managed Prometheus.
  podMonitoring: null  # <bool>

# A team's lists, which go under the run's own and are not replaced by them. The command fills them from the site file.
site:
  # Variables. One of the same name in workload.envs or network.ncclSettings replaces it.
  envs: null  # <envs>
  # NCCL variables, which the run's own replace in the same way.
  ncclSettings: null  # <envs>
  # Buckets to mount. A mount of the run's at the same path replaces one.
  gcsMounts: null  # <gcs-mounts>
  # Claims to mount, replaced in the same way.
  pvcMounts: null  # <pvc-mounts>
  # Mounts in short form, replaced in the same way.
  mounts: null  # <list>
  # Tolerations, added to the run's.
  tolerations: null  # <objects>

# Checks that can be turned off.
checks:
  # Refuse a layout that does not divide the GPUs, the batch or the model.
  layout: true  # <bool>
  # Stop a first attempt that is not allowed to write to the artifact folder.
  artifacts: true  # <bool>
  # In the pod, check the GPUs, the IMEX channel and the NCCL plugin before training.
  hardware: true  # <bool>
  # Measure the GPUs and links before each attempt, and leave a bad node. Default: on in train mode, on a cluster.
  probe: null  # <bool>
  # Fail a pod whose launcher exits 0, or does not exit, although torchrun or a rank crashed and no step followed.
  maskedFailure: true  # <bool>
  # Stop a Megatron-Bridge run whose final configuration has lost a setting of yours, or does not match its weights.
  settings: true  # <bool>
  # Fail a run that the trainer ends before its last step, as train.exit_interval does.
  earlyStop: true  # <bool>
  # In train mode, test that Megatron-Bridge's checkpoints give back its loss, and restart a long run once to try one.
  checkpoints: true  # <bool>
  # Score a Megatron-Bridge export with transformers, and publish it only if it gives back the trainer's loss.
  export: true  # <bool>

# The probe of checks.probe, and of the probe engine.
probe:
  # Time allowed for one round of a test, and twice that for a second. Default: 60s.
  timeout: null  # <duration>
  # On the probe engine, also keep every GPU at full load for this long.
  burnIn: null  # <duration>
  # Each node's rack, by its name. `pilothouse accept` sets it. Default: the NVLink domain that nvidia-smi shows.
  racks: null  # <labels>
