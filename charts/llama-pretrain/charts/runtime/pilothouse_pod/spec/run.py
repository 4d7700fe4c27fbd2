"""A run as `resolve()` gives it: the preset, the user's values and the overrides, combined.

Pods store it in the artifact folder, so a field keeps its name, and a new one needs a default. An empty string or a
zero means "none".
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

from pilothouse_pod.records import jsonform

STREAM, MEGATRON_ORDER = "stream", "megatron"  # the orders of data
NO_LIMIT = 1_000_000  # of restarts, in the JobSet too. The supervisor then ends a run that makes no progress
KEPT = "as the run began"  # the source of a default that was taken from the checkpoint's record
SCHEDULE, OPTIMIZER, WEIGHTS = "schedule", "optimizer", "weights"  # what is inherited; each includes those after it
BEFORE_TRAINING = ("import", "data")
BESIDE_TRAINING = (*BEFORE_TRAINING, "export", "evaluate")  # the stages that do not train


@dataclass(frozen=True, kw_only=True)
class Platform:
    """A row of data/platforms.yaml."""

    name: str
    gpu: str
    gpu_name: str
    gpus_per_node: int
    nodes_per_rack: int = 1
    accelerator: str = ""
    memory_gb: int = 0
    peak_tflops: dict[str, float] = field(default_factory=dict)  # dense, by "bf16", "fp8" and "fp4"
    ranks_per_numa_node: int = 0
    generation: str = ""
    tuning_over_script: tuple[str, ...] = ()  # variables of NVIDIA's tuning that beat the network plugin's script

    @property
    def is_hopper(self) -> bool:
        """A stored run may be from before `generation`, when one name of presets stood for Hopper."""
        return self.generation == "hopper" if self.generation else self.gpu == "h100"


@dataclass(frozen=True, kw_only=True)
class Model:
    """A row of data/models.yaml, or what a config.json says. Overrides change its shape, but not the counts."""

    name: str
    family: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    vocab: int
    total_params: int
    active_params: int
    kv_groups: int = 0  # 0 with multi-head latent attention (MLA)
    head_dim: int = 0
    gated_mlp: bool = True
    tied_embeddings: bool = False
    linear_biases: bool = False
    experts: int = 0
    topk: int = 0
    expert_ffn: int = 0
    shared_expert_ffn: int = 0
    moe_layers: int = 0
    q_lora_rank: int = 0
    kv_lora_rank: int = 0
    qk_nope_dim: int = 0
    qk_rope_dim: int = 0
    v_head_dim: int = 0
    mtp_layers: int = 0
    window: int = 0  # the sliding attention window of `window_layers` of the layers
    window_layers: int = 0
    global_head_dim: int = 0  # with `global_kv_groups`, of the layers without a window, if they differ
    global_kv_groups: int = 0
    post_norms: bool = False  # attention and the MLP have a norm after them too
    index_heads: int = 0  # of sparse attention's indexer
    index_dim: int = 0
    expert_latent: int = 0  # the experts' input is projected down to this width
    attention_interval: int = 0  # every Nth layer has attention with an output gate, and the others Gated DeltaNet
    layer_pattern: str = ""  # each layer is just one of Mamba (M), attention (*), experts (E) and an MLP (-)
    linear_heads: int = 0  # the value heads of Gated DeltaNet or Mamba
    linear_head_dim: int = 0
    linear_groups: int = 0  # the key heads, which are Mamba's groups
    linear_key_dim: int = 0  # Mamba's state size
    conv_width: int = 0
    linear_attention: bool = False  # only in a stored run: Gated DeltaNet, without the fields above
    gpu_only: bool = False  # Megatron has its layers only for a GPU
    extra_slots: int = 0  # the pipeline split counts the embedding and the loss as this many layers
    layouts: dict[str, str] = field(default_factory=dict)  # layout strings by PP x VP
    optimizer: str = "adam"
    hub_repo: str = ""
    max_positions: int = 0
    rope_scaling: int = 0
    config: str = ""  # the text of the user's config.json, from which the trainer builds it
    unsized: bool = False  # of a family that data/families.yaml lacks, so the shape is a guess and the counts are 0

    @property
    def modelled(self) -> bool:
        """Whether its FLOPs and memory follow from these fields."""
        return not (self.linear_attention or self.unsized)

    @property
    def unfused_attention(self) -> bool:
        """Megatron holds every score in memory for sparse attention, and to cap Gemma 2's."""
        return bool(self.index_heads) or self.family == "gemma2"

    @property
    def linear_layers(self) -> int:
        """Those with Gated DeltaNet or Mamba."""
        if self.attention_interval:
            return self.layers - self.layers // self.attention_interval
        return self.layer_pattern.count("M")

    @property
    def attention_layers(self) -> int:
        return self.layer_pattern.count("*") if self.layer_pattern else self.layers - self.linear_layers

    @property
    def linear_widths(self) -> tuple[int, int, int]:
        """In a linear layer: its input projection's output, the part of that which is convolved, and the values."""
        values = self.linear_heads * self.linear_head_dim
        convolved = values + 2 * self.linear_groups * self.linear_key_dim
        return convolved + values + self.linear_heads * (1 if self.layer_pattern else 2), convolved, values


@dataclass(frozen=True, kw_only=True)
class Rope:
    """What the run changes of the model's own RoPE."""

    base: float = 0
    yarn_factor: float = 0  # 1: no scaling
    original_length: int = 0


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The row of data/presets-ENGINE.csv that the run starts from."""

    variant: str
    gpus: int
    gbs: int
    mbs: int
    seq: int
    tp: int
    pp: int
    cp: int
    vp: int
    ep: int
    etp: int
    fsdp: bool = False
    graphs: str = ""
    graph_scope: tuple[str, ...] = ()
    recompute_layers: int = 0
    recompute_modules: tuple[str, ...] = ()
    offload_layers: int = 0
    dispatcher: str = ""
    a2a_overlap: bool = False
    cutedsl: bool = False
    user_buffers: bool = False
    layout: str = ""
    published: bool = True
    borrowed_from: str = ""  # there is no preset for this run, and this one, without its layout, is the nearest


@dataclass(frozen=True, kw_only=True)
class Layout:
    tp: int = 1
    pp: int = 1
    cp: int = 1
    vp: int = 1  # 1: not interleaved
    ep: int = 1
    etp: int = 1
    sequence: bool = False
    stages: str = ""  # a Megatron pipeline layout string

    def label(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "CP": self.cp, "VP": self.vp, "EP": self.ep}
        return " ".join(f"{name}{size}" for name, size in sizes.items() if size > 1 or name in ("TP", "PP"))


@dataclass(frozen=True, kw_only=True)
class Tuning:
    graphs: str = ""
    graph_scope: tuple[str, ...] = ()
    fsdp: bool = False
    user_buffers: bool = False
    recompute_layers: int = 0
    recompute_modules: tuple[str, ...] = ()
    offload_layers: int = 0
    dispatcher: str = ""
    a2a_overlap: bool = False
    cutedsl: bool = False
    deterministic: bool = False
    safe_numerics: bool = False

    @property
    def loss_kernel(self) -> str:
        """Transformer Engine's rounds the softmax to bf16, so a well-predicted token gets a coarse gradient or none."""
        return "native" if self.safe_numerics else "te"

    @property
    def full_iteration_graph(self) -> bool:
        return self.graphs == "full_iteration" or "full_iteration" in self.graph_scope


@dataclass(frozen=True, kw_only=True)
class Data:
    paths: tuple[str, ...] = ()
    index_folder: str = ""
    tokenizer: str = ""
    raw: tuple[str, ...] = ()  # files, folders and patterns, each after its weight or none
    chat: tuple[str, ...] = ()
    text_field: str = "text"
    separator: str = ""  # a token or its id
    hub: tuple[str, ...] = ()  # the entries of `raw` or `chat` that the data stage downloads first
    order: str = MEGATRON_ORDER  # a pod also asks the checkpoints, and `with_own_data` takes its answer
    mask_documents: bool = False
    held_out: float = 0.05  # the share of `chat`, or of a stream's text
    max_bad_records: int = 0
    packs: str = ""  # where the data stage packed `chat`. Only a pod knows, and `with_own_data` fills it in

    @property
    def own(self) -> tuple[str, ...]:
        return self.raw or self.chat


@dataclass(frozen=True, kw_only=True)
class Validation:
    interval: int = 0
    batches: int = 0
    paths: tuple[str, ...] = ()
    sets: tuple[str, ...] = ()  # NAME=PATH, for each entry of each set


@dataclass(frozen=True, order=True)
class Span:
    """Steps, both ends included."""

    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}" if self.first < self.last else str(self.first)

    @property
    def words(self) -> str:
        return f"steps {self}" if self.first < self.last else f"step {self}"

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


@dataclass(frozen=True, kw_only=True)
class SaveCost:
    """An estimate, from which the default interval follows."""

    bytes: int = 0
    step_s: float = 0.0
    stall_s: float = 0.0  # for which training stands still
    background_s: float = 0.0  # from then until it is final


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: str = ""
    url: str = ""  # the same place as gs://..., if it is in a bucket
    interval: int = 0
    keep: int = -1
    keep_every: int = 0
    thins: bool = False  # older ones are kept too, ever fewer with age
    async_save: bool = False
    reshardable: bool = False
    any_layout: bool = False  # they load under another layout even if not reshardable
    load_from: str = ""
    pretrained: str = ""
    inherit: str = ""  # from `load_from`. With WEIGHTS, the chart has moved that to `pretrained`
    branch: bool = False  # the run's length and schedule count from the step that it loads
    step: int = 0
    rollback_id: str = ""
    change_id: str = ""
    skip_steps: tuple[Span, ...] = ()
    take_over: bool = False
    cost: SaveCost = SaveCost()


@dataclass(frozen=True, kw_only=True)
class Curve:
    """A schedule of the learning rate. Its places are in steps done, and so need not be whole after another batch."""

    shape: str
    peak: float | None = None  # None: the trainer's
    floor: float = 0.0
    begin: float = 0.0  # of the warm-up
    warm: float = 0.0  # its end
    falls: float = 0.0  # the start of the decay
    end: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The other run's checkpoint from which this one goes on. Until a pod has read it, only the step may be known."""

    step: int = 0
    batch: int = 0
    length: int = 0  # of a sequence
    last: int = 0  # the other run's last step
    curve: Curve | None = None


@dataclass(frozen=True, kw_only=True)
class Phase:
    """A run's place in a programme."""

    programme: str = ""  # the release's name
    name: str = ""
    parent: str = ""
    parent_folder: str = ""  # of its checkpoints
    names: tuple[str, ...] = field(default=(), compare=False)  # of all phases, in order
    names_now: tuple[str, ...] = field(default=(), compare=False)  # if those have changed since it ended
    tokenizers: tuple[str, ...] = field(default=(), compare=False)  # their training.data.tokenizer
    is_side: bool = field(default=False, compare=False)  # the last phase does not come from it
    folder: str = ""  # of the programme's artifacts, in the pod
    url: str = ""
    decay: str = ""  # the programme's training.decay, which counts from the end of a whole schedule
    later: tuple[dict[str, str], ...] = ()  # the phases that go on with its schedule: their names, lengths and batches


@dataclass(frozen=True, kw_only=True)
class Finetune:
    """What the stages before training share, in any task."""

    folder: str = ""
    source: str = ""  # the Hugging Face weights to import


@dataclass(frozen=True, kw_only=True)
class Dpo:
    beta: float = 0.1
    lora: bool = False


@dataclass(frozen=True, kw_only=True)
class Export:
    folder: str = ""
    merge: bool = False
    step: int | None = None  # None: the newest; 0: the weights that the run started from
    average: tuple[str, ...] = ()  # steps, and paths of checkpoints or of their folders


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    tasks: tuple[str, ...] = ()
    task_folder: str = ""
    every: int = 0  # steps
    reference: str = ""  # a run's folder, or gs://...


@dataclass(frozen=True, kw_only=True)
class Profile:
    nsys: bool = False
    pytorch: bool = False
    memory: bool = False
    start_step: int = 5
    end_step: int = 6
    ranks: tuple[int, ...] = (0,)

    @property
    def is_on(self) -> bool:
        return self.nsys or self.pytorch or self.memory


@dataclass(frozen=True, kw_only=True)
class Wandb:
    project: str = ""
    name: str = ""
    entity: str = ""


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """From a record of data/plugins.yaml. A stored run that names none had gIB."""

    name: str = "gIB"
    value: str = "gibVersion"  # the key under `network` that names its image
    libraries: str = "/usr/local/gib/lib64"
    settings: dict[str, str] = field(default_factory=dict)
    oldest_driver: str = ""


@dataclass(frozen=True, kw_only=True)
class Network:
    mode: str = "none"
    plugin: Plugin = field(default_factory=Plugin)
    plugin_image: str = ""  # empty: the pod installs no plugin
    image_nccl: bool = False  # the training image's NCCL is used, and not the plugin's
    tuner_config: str = ""  # empty: the plugin chooses
    socket_interface: str = "lo"


@dataclass(frozen=True, kw_only=True)
class Capacity:
    type: str = ""
    preemptions_per_node_day: float = 0.0
    stop_at_uptime_s: int = 0  # when a node has been up this long its lease is nearly over


@dataclass(frozen=True, kw_only=True)
class Artifacts:
    folder: str = ""  # in the pod
    url: str = ""  # the same place as gs://..., if it is in a bucket
    publish_every_s: int = 30

    def locate(self, path: str) -> str:
        """A pod's path as a person would find it: as gs://..., if it is in this folder and that is in a bucket."""
        return self.url + path.removeprefix(self.folder) if self.url and path.startswith(f"{self.folder}/") else path


@dataclass(frozen=True, kw_only=True)
class Resilience:
    watchdog: bool = True
    dns_timeout_s: int = 900
    startup_timeout_s: int = 2700
    step_timeout_s: int = 300
    save_timeout_s: int = 900
    step_time_s: int = 60
    shutdown_s: int = 20  # from SIGTERM until the trainer is killed
    grace_s: int = 60
    time_limit_s: int = 0
    max_restarts: int = 0
    max_attempts_without_progress: int = 3
    max_rollbacks: int = 0  # 0: a loss spike is only recorded
    straggler_report_s: int = 0


@dataclass(frozen=True, kw_only=True)
class Probe:
    enabled: bool = False
    timeout_s: int = 60  # for one round of a test
    burn_in_s: int = 0
    pass_mark: float = 0.0
    racks: dict[str, str] = field(default_factory=dict)  # by node


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One JobSet: import, data, then train or workload, then export."""

    name: str
    nodes: int
    gpus_per_node: int
    trains: bool = False
    jobset: str = ""  # its name. Empty in a run whose stages were all Jobs of one JobSet


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    namespace: str = "default"
    owner: str = ""
    version: str = ""  # the chart's
    revision: str = field(default="", compare=False)  # a digest of the settings, if `helm upgrade` can change them
    engine: str
    mode: str = "benchmark"
    trial: bool = False  # a benchmark of `pilothouse tune`, for a run in train mode
    task: str = "pretrain"
    precision: str = ""
    image: str = ""
    entrypoint: str = ""
    plugin: str = ""  # a digest of training.plugin
    config_source: str = "script"
    queue: str = ""
    platform: Platform
    embedded: bool = False  # the pods are processes on one machine, whatever the platform says
    model: Model | None = None  # the custom engine has one only if the user names it
    preset: Preset | None = None  # bridge and nemo2 only
    gpus: int
    nodes: int
    gpus_per_node: int
    slice_size: int = 0
    slice_size_given: bool = False  # by the user, so that it does not follow the number of nodes
    topology: dict[str, str] = field(default_factory=dict)  # Kueue's pod annotations
    phase: Phase = Phase()
    origin: Origin = Origin()
    steps: int = 0  # the number of the last, and so with those of the origin
    tokens: int = 0  # if the user gave these in place of steps
    epochs: float = 0  # or these. `steps` is then 0 until the data is prepared
    seed: int | None = None
    schedule: str = ""
    trust_remote_code: bool = False
    log_interval: int = 1  # steps between step lines
    global_batch_size: int = 0
    useful_batch: int = 0  # in tokens, if the global batch was derived from it
    micro_batch_size: int = 0
    sequence_length: int = 0
    learning_rate: float | None = None
    min_learning_rate: float | None = None
    warmup_steps: int | None = None
    decay: str = ""
    curve: Curve | None = None  # if it is not the plain one from step 0 to `steps`
    weight_decay: float | None = None
    rope: Rope = Rope()
    layout: Layout = Layout()
    tuning: Tuning = Tuning()
    data: Data = Data()
    validation: Validation = Validation()
    checkpoint: Checkpoint = Checkpoint()
    finetune: Finetune = Finetune()
    dpo: Dpo = Dpo()
    export: Export = Export()
    evaluation: Evaluation = Evaluation()
    profile: Profile = Profile()
    tensorboard: bool = False
    wandb: Wandb = Wandb()
    dry_run: bool = False
    network: Network = Network()
    capacity: Capacity = Capacity()
    artifacts: Artifacts = Artifacts()
    buckets: dict[str, str] = field(default_factory=dict)  # gs://..., by where the pods mount it
    resilience: Resilience = Resilience()
    probe: Probe = Probe()
    metrics_port: int = 0
    check_layout: bool = True
    check_masked_failure: bool = True
    check_artifacts: bool = True
    check_hardware: bool = False
    check_settings: bool = True
    check_early_stop: bool = True
    check_checkpoints: bool = True
    check_export: bool = True
    stages: tuple[Stage, ...] = ()
    arguments: tuple[str, ...] = ()  # the launcher's, before ${NNODES} and the like are filled in
    asked: tuple[str, ...] = ()  # settings under `training` that a value or an override gave, such as "parallelism.tp"
    overridden: dict[str, str] = field(default_factory=dict)  # override key -> the setting that was taken from it
    sources: dict[str, str] = field(default_factory=dict)  # setting -> where its derived default comes from
    user_env: tuple[str, ...] = ()  # names of the variables that the user set
    secret_env: tuple[str, ...] = ()  # those of them that come from a Secret
    notices: tuple[str, ...] = ()
    install_notices: tuple[str, ...] = ()  # those of them that matter only on a cluster, and not to a plan
    refusals: tuple[str, ...] = ()  # mistakes for which the run must not start
    problems: tuple[str, ...] = ()  # of the layout. They are refusals too, unless checks.layout is false
    problem_rules: tuple[str, ...] = ()  # the id of the rule that each of them breaks

    @property
    def has_uneven_sequences(self) -> bool:
        """Context parallelism cuts each masked document into equal parts, for which it is padded."""
        return self.data.mask_documents and self.layout.cp > 1

    @property
    def trains_adapter(self) -> bool:
        return self.task == "lora" or (self.task == "dpo" and self.dpo.lora)

    @property
    def sequences_per_pack(self) -> int:
        """A row of prepared chat is one sequence, or the two of a preference pair, which stay in one forward pass."""
        return 2 if self.task == "dpo" else 1

    @property
    def own_steps(self) -> int:
        return max(self.steps - self.origin.step, 0)

    @property
    def starts_anew(self) -> bool:
        """Whether it is a run of its own from its origin on, and not the rest of the other run."""
        return self.checkpoint.branch or self.checkpoint.inherit == OPTIMIZER

    @property
    def follows_schedule(self) -> bool:
        """Whether it is a branch or a phase that takes its rate from its origin."""
        return self.checkpoint.branch and self.checkpoint.inherit in ("", SCHEDULE)

    @property
    def step_tokens(self) -> int:
        return self.global_batch_size * self.sequence_length

    @property
    def dp(self) -> int:
        return self.gpus // (self.layout.tp * self.layout.pp * self.layout.cp)

    @property
    def batch_is_fixed(self) -> bool:
        return "globalBatchSize" in self.asked or self.sources.get("globalBatchSize") == KEPT

    @property
    def batch_is_derived(self) -> bool:
        return bool(self.useful_batch) and not self.batch_is_fixed

    @property
    def safe_start(self) -> bool:
        """Whether it takes only the speed from a preset."""
        return self.mode == "train" or self.trial

    @property
    def has_jobset_for_each_stage(self) -> bool:
        """In older releases all stages shared one."""
        return any(stage.jobset for stage in self.stages)

    @property
    def training_stage(self) -> Stage:
        """Or the last stage, in a release that does not train."""
        return next((stage for stage in self.stages if stage.trains), self.stages[-1])


def read_run(file: str) -> Run:
    return jsonform.load(Run, json.loads(Path(file).read_bytes()))
