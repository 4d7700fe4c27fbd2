"""The table of settings: one row for each value under `training`.

To add a setting, give it a row here and a field in `run.py`, and run `make generate`. That writes values.yaml, the
schema and the values reference from this table. An engine that the row does not name refuses the setting.
"""

from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any


class OnResume(Enum):
    """Whether a run may go on from its checkpoints after a change of the setting."""

    FREE = "yes"
    DATA_ORDER = "yes, but some data may be repeated or passed over"
    UNTRIED = "yes, but not yet tried on a GPU"
    LAYOUT = "yes, unless an earlier release saved its checkpoints"
    SCHEDULE = "yes, except on nemo2"
    ORIGIN = "no: the checkpoint was trained from the old one"
    TENSORS = "no: the checkpoint would not fit"


@dataclass(frozen=True)
class Derived:
    """A default that `resolve()` or the trainer works out, described for the values reference."""

    words: str


@dataclass(frozen=True)
class Applied:
    """The engine's `command.py` applies the setting, to these keys of the trainer if it has any."""

    keys: tuple[str, ...] = ()
    automatic: bool = False  # the setting's value goes to the key as it is, with no code of the engine's
    read_back: bool = False  # an override of one of the keys counts as the setting


@dataclass(frozen=True)
class Refused:
    why: str = ""  # with a way out, if there is more to say than that the engine lacks it


def sends(key: str) -> Applied:
    return Applied((key,), automatic=True)


def sets(*keys: str) -> Applied:
    return Applied(keys)


def reads(*keys: str) -> Applied:
    return Applied(keys, read_back=True)


@dataclass(frozen=True)
class Setting:
    key: str
    kind: str  # a type of tools/generate_values.py, or choices between bars
    meaning: str
    _: KW_ONLY
    resume: OnResume
    default: Any = None
    field: str = ""  # of the run, such as "data.held_out". `resolve()` copies the value there as it is
    ends_in: str = ""  # or the field where a step of `resolve()` leaves its result, if a resume must compare that
    when_null: Any = None  # what an override of null means, if it is allowed
    is_value: bool = True  # false if only an override can give it
    all_engines: bool = False  # it works alike on bridge, nemo2 and smoke, unless their column says more
    bridge: Applied | Refused | None = None
    nemo2: Applied | Refused | None = None
    smoke: Applied | Refused | None = None
    custom: Applied | Refused | None = None

    def on(self, engine: str) -> Applied | Refused:
        column: Applied | Refused | None = getattr(self, engine, None)
        if column:
            return column
        return Applied() if self.all_engines and engine != "custom" else Refused()

    def works_on(self, engine: str) -> bool:
        return isinstance(self.on(engine), Applied)


FREE, DATA_ORDER, UNTRIED, LAYOUT, SCHEDULE, ORIGIN, TENSORS = OnResume
YES = Applied()
PRESET = Derived("the preset's")
TRAINER = Derived("the trainer's")
_STRATEGY = "trainer.strategy"
NO_MEAN_OF_ADAPTERS = (
    "the mean of adapters' factors is not the mean of their products; average runs that train all their weights"
)

GROUPS = {
    "rope": "Another RoPE than the model's own, as for a longer context. The export's config has it.",
    "parallelism": "How the model is split over the GPUs. The data-parallel size is what remains of them.",
    "recompute": "Computing activations again to save memory: whole layers or named modules, but not both.",
    "moe": "How tokens travel to the experts of a mixture-of-experts model.",
    "data": "What to train on. With nothing here, pre-training makes up mock data and a fine-tune takes SQuAD.",
    "validation": "The loss on held-out data. It is on in train mode with real data, and whenever one of these is set.",
    "checkpoint": "Checkpoints. Saving is on in train mode, and whenever folder or interval is set.",
    "finetune": "The stages before training, which import weights and prepare data. Pre-training may have them too.",
    "dpo": "Preference tuning, with task dpo.",
    "export": "A Hugging Face model from the last checkpoint, written by a stage after training.",
    "evaluation": "Benchmark scores of each milestone and of the last checkpoint, from lm-eval in a job of its own.",
    "profile": "Profiles, written to the artifact folder.",
    "wandb": "Weights & Biases. It is on when project is set, and takes its key from workload.wandbKeySecret.",
}

# fmt: off
_ROWS = (
    Setting("engine", "bridge|nemo2|smoke|custom|probe",
            "The trainer: bridge (Megatron-Bridge), nemo2, smoke (a small Llama in plain torch), custom (your "
            "workload_launcher alone) or probe (only tests the nodes).",
            default="bridge", ends_in="engine", resume=TENSORS, all_engines=True, custom=YES),
    Setting("mode", "benchmark|train",
            "benchmark runs NVIDIA's preset as published. train saves and restarts, starts from the library's safe "
            "settings, and takes only speed from the preset.",
            default="benchmark", resume=FREE, all_engines=True, custom=YES),
    Setting("model", "text", "A model's name, as `pilothouse recipes` shows it.",
            default=Derived("llama31_405b, or tiny_llama on the smoke engine"), ends_in="model.name", resume=TENSORS,
            all_engines=True, custom=YES),
    Setting("modelConfig", "text", "The text of a Hugging Face config.json, given with --set-file. It replaces model.",
            resume=TENSORS, bridge=YES, smoke=YES, custom=YES),
    Setting("weights", "text",
            "Hugging Face weights to start from: a name on the Hub, or a folder on a mount. Or random.",
            default=Derived("random weights, or in a fine-tune the model's own"), ends_in="finetune.source",
            resume=ORIGIN, all_engines=True),
    Setting("trustRemoteCode", "bool", "Run the Python code that comes with a Hugging Face model or tokenizer.",
            default=False, field="trust_remote_code", resume=FREE, all_engines=True),
    Setting("task", "pretrain|sft|lora|dpo",
            "Pre-training, a fine-tune of all weights, a fine-tune of an adapter, or preference tuning (bridge only).",
            default="pretrain", ends_in="task", resume=TENSORS, all_engines=True, custom=YES),
    Setting("precision", "text", "bf16, fp8_cs, fp8_mx, fp8_sc, nvfp4, fp8_ds (nemo2 only) or fp32 (smoke only).",
            default=Derived("fp8_mx; bf16 on nemo2, for dpo or with modelConfig; fp32 on smoke"),
            ends_in="precision", resume=UNTRIED, all_engines=True, custom=YES),
    Setting("variant", "text", "Which of NVIDIA's presets to take, where a model has several.",
            default=Derived("v2, else v1, else the unnamed one"), resume=FREE, bridge=YES, nemo2=YES),
    Setting("entrypoint", "path", "Another path for run_script.py, such as your own checkout on a mount.",
            default=Derived("the image's"), field="entrypoint", resume=FREE, bridge=YES, smoke=YES,
            nemo2=Refused("it names Megatron-Bridge's run_script.py; unset it, or bring your own script with "
                          "training.engine=custom")),
    Setting("plugin", "text",
            "The text of a Python file, given with --set-file. It may define configure, callbacks and forward_step.",
            field="plugin", resume=FREE, bridge=YES),
    Setting("configSource", "script|library",
            "Where Megatron-Bridge's configuration starts: NVIDIA's run_script.py, or the library's defaults.",
            default=Derived("script for a benchmark with a preset, or with entrypoint; else library"), resume=FREE,
            bridge=YES, nemo2=Refused("it always starts from NeMo's own recipe; unset it")),
    Setting("numerics", "preset|safe",
            "preset keeps the numerics that NVIDIA tuned for speed. safe takes the library's, such as FP32 gradients.",
            default=Derived("safe in train mode, else preset"), ends_in="tuning.safe_numerics", resume=UNTRIED,
            bridge=sets("ddp.grad_reduce_in_fp32"), nemo2=sets("trainer.plugins.grad_reduce_in_fp32")),
    Setting("steps", "count", "How many steps to train.",
            default=Derived("50, or 20 on the smoke engine"), resume=FREE,
            bridge=reads("train.train_iters"), nemo2=reads("trainer.max_steps"), smoke=reads("train.train_iters"),
            custom=YES),
    Setting("tokens", "text", "How many tokens to train on, such as 500M or 2T, in place of steps.",
            resume=FREE, all_engines=True, custom=YES),
    Setting("epochs", "number", "How many passes a fine-tune makes over data.chat, in place of steps.",
            default=Derived("2 in train mode, or 1 for dpo, if neither steps nor tokens is set"),
            resume=FREE, all_engines=True),
    Setting("seed", "whole", "The seed of the first weights, of dropout and of the data's order.",
            default=TRAINER, field="seed", resume=DATA_ORDER,
            bridge=sends("rng.seed"), nemo2=YES, smoke=sends("rng.seed")),
    Setting("decay", "text",
            "How long the rate of wsd falls, at the end of this run or phase: tokens such as 100B, or a share such as "
            "0.2. With 1 it falls from the start.",
            default=Derived("a tenth of the schedule"), field="decay", resume=SCHEDULE,
            bridge=sets("scheduler.lr_wsd_decay_iters"), smoke=sets("scheduler.lr_wsd_decay_iters")),
    Setting("schedule", "cosine|linear|wsd|constant",
            "How the learning rate moves after the warm-up. wsd holds the peak, and then falls in a straight line.",
            default=Derived("wsd with decay; else cosine, or constant on the smoke engine"), field="schedule",
            resume=SCHEDULE,
            bridge=sets("scheduler.lr_decay_style"), nemo2=sets("optim.lr_scheduler"),
            smoke=sets("scheduler.lr_decay_style")),
    Setting("globalBatchSize", "count", "Sequences in one step. In dpo each pair is two.",
            default=Derived("in train mode what suits the model and the length; else the preset's, scaled with "
                            "workload.gpus"),
            ends_in="global_batch_size", resume=DATA_ORDER,
            bridge=reads("train.global_batch_size"), nemo2=reads("data.global_batch_size"),
            smoke=reads("train.global_batch_size"), custom=YES),
    Setting("microBatchSize", "count", "Sequences in one forward pass.",
            default=Derived("the preset's, or 2 for dpo"), resume=FREE,
            bridge=reads("train.micro_batch_size"), nemo2=reads("data.micro_batch_size"),
            smoke=reads("train.micro_batch_size")),
    Setting("sequenceLength", "count", "Tokens in one sequence, for the model and the data alike.",
            default=PRESET, ends_in="sequence_length", resume=DATA_ORDER,
            bridge=reads("model.seq_length", "dataset.sequence_length", "dataset.seq_length"),
            nemo2=reads("data.seq_length", "model.config.seq_length"), smoke=reads("model.seq_length"), custom=YES),
    Setting("learningRate", "number", "The peak learning rate.",
            default=Derived("in train mode what suits the model, the task and the length; else the trainer's"),
            field="learning_rate", resume=SCHEDULE,
            bridge=sends("optimizer.lr"), nemo2=sends("optim.config.lr"), smoke=sends("optimizer.lr")),
    Setting("minLearningRate", "number", "The learning rate at the end of the decay.",
            default=Derived("in pre-training a tenth of learningRate; else the trainer's"),
            field="min_learning_rate", resume=SCHEDULE,
            bridge=sets("optimizer.min_lr"), nemo2=sets("optim.lr_scheduler.min_lr"), smoke=sends("optimizer.min_lr")),
    Setting("warmupSteps", "whole", "Steps over which the learning rate rises to its peak.",
            default=Derived("10 in a benchmark; in train mode 1% of the steps, 3% in a fine-tune or 10% in dpo, at "
                            "most 2000"),
            field="warmup_steps", resume=SCHEDULE,
            bridge=sets("scheduler.lr_warmup_iters"), nemo2=sets("optim.lr_scheduler.warmup_steps"),
            smoke=sends("scheduler.lr_warmup_iters")),
    Setting("weightDecay", "number", "AdamW's weight decay, on everything but biases and norms.",
            default=Derived("the trainer's: 0.033 on Megatron-Bridge"), field="weight_decay", resume=FREE,
            bridge=sets("optimizer.weight_decay"), nemo2=sends("optim.config.weight_decay")),
    Setting("logInterval", "count", "Steps between two step lines.",
            default=1, field="log_interval", resume=FREE, is_value=False, bridge=reads("logger.log_interval")),

    Setting("rope.base", "number", "The base of its frequencies, which a config.json calls rope_theta.",
            default=Derived("the model's"), field="rope.base", resume=FREE, bridge=sets("model.rotary_base")),
    Setting("rope.yarnFactor", "number",
            "Scale it with YaRN, for a context this many times as long. 1 turns the model's own scaling off.",
            default=Derived("the model's scaling"), field="rope.yarn_factor", resume=FREE,
            bridge=sets("model.yarn_rotary_scaling_factor")),
    Setting("rope.originalLength", "count", "The sequence length before that scaling. A yarnFactor above 1 needs it.",
            field="rope.original_length", resume=FREE, bridge=sets("model.yarn_original_max_position_embeddings")),

    Setting("parallelism.tp", "count", "Tensor parallel size.",
            default=PRESET, ends_in="layout.tp", resume=LAYOUT, bridge=reads("model.tensor_model_parallel_size"),
            nemo2=reads(f"{_STRATEGY}.tensor_model_parallel_size"), smoke=reads("model.tensor_model_parallel_size")),
    Setting("parallelism.pp", "count", "Pipeline parallel size.",
            default=PRESET, ends_in="layout.pp", resume=LAYOUT, bridge=reads("model.pipeline_model_parallel_size"),
            nemo2=reads(f"{_STRATEGY}.pipeline_model_parallel_size"),
            smoke=reads("model.pipeline_model_parallel_size")),
    Setting("parallelism.cp", "count", "Context parallel size.",
            default=PRESET, resume=FREE, bridge=reads("model.context_parallel_size"),
            nemo2=reads(f"{_STRATEGY}.context_parallel_size")),
    Setting("parallelism.vp", "count-or-none", "Virtual stages on each pipeline rank. 1 turns interleaving off.",
            default=PRESET, ends_in="layout.vp", when_null=1, resume=LAYOUT,
            bridge=reads("model.virtual_pipeline_model_parallel_size"),
            nemo2=reads(f"{_STRATEGY}.virtual_pipeline_model_parallel_size")),
    Setting("parallelism.ep", "count", "Expert parallel size.",
            default=PRESET, ends_in="layout.ep", resume=LAYOUT, bridge=reads("model.expert_model_parallel_size"),
            nemo2=reads(f"{_STRATEGY}.expert_model_parallel_size")),
    Setting("parallelism.etp", "count", "Tensor parallel size inside the experts.",
            default=Derived("the preset's, else tp"), ends_in="layout.etp", when_null=0, resume=LAYOUT,
            bridge=reads("model.expert_tensor_parallel_size"), nemo2=reads(f"{_STRATEGY}.expert_tensor_parallel_size")),
    Setting("parallelism.sequence", "bool", "Sequence parallelism.",
            default=Derived("on when tp is above 1"), resume=FREE,
            bridge=reads("model.sequence_parallel"), nemo2=reads(f"{_STRATEGY}.sequence_parallel")),
    Setting("parallelism.layout", "text", 'A Megatron pipeline layout string, such as "Et*4|(t*4|)*14tmL".',
            default=Derived("the preset's, else an even split"), ends_in="layout.stages", when_null="", resume=LAYOUT,
            bridge=reads("model.pipeline_model_parallel_layout"),
            nemo2=reads(f"{_STRATEGY}.pipeline_model_parallel_layout")),

    Setting("cudaGraphs", "bool-or-text",
            "CUDA graphs: true, false, or an implementation (transformer_engine, local or full_iteration).",
            default=PRESET, when_null="none", resume=FREE,
            bridge=reads("model.cuda_graph_impl"), nemo2=reads("model.config.enable_cuda_graph")),
    Setting("cudaGraphScope", "words", "What the graphs capture, such as [attn, mlp].",
            default=PRESET, when_null=(), resume=FREE, bridge=reads("model.cuda_graph_scope"), nemo2=YES),
    Setting("fsdp", "bool", "Megatron FSDP. It turns the preset's CUDA graphs off.",
            default=PRESET, ends_in="tuning.fsdp", resume=TENSORS,
            bridge=reads("ddp.use_megatron_fsdp"), nemo2=sets(f"{_STRATEGY}.fsdp")),
    Setting("userBuffers", "bool", "Register buffers with NCCL beforehand.",
            default=PRESET, resume=FREE,
            bridge=reads("ddp.nccl_ub"), nemo2=reads(f"{_STRATEGY}.ddp.nccl_ub")),
    Setting("sharp", "bool", "Refused when true: SHARP needs InfiniBand switches, which GKE does not have.",
            default=False, resume=FREE, bridge=reads("dist.use_sharp"), nemo2=reads(f"{_STRATEGY}.use_sharp")),
    Setting("recompute.layers", "whole", "Layers of each stage to recompute in full. 0 turns the preset's off.",
            default=PRESET, when_null=0, resume=FREE,
            bridge=reads("model.recompute_num_layers"), nemo2=reads("model.config.recompute_num_layers")),
    Setting("recompute.modules", "words",
            "Modules to recompute in every layer, such as [mlp, core_attn]. [] turns the preset's off.",
            default=PRESET, when_null=(), resume=FREE,
            bridge=reads("model.recompute_modules"), nemo2=reads("model.config.recompute_modules")),
    Setting("offloadLayers", "whole", "Layers whose activations wait in the node's memory. 0 turns the preset's off.",
            default=PRESET, when_null=0, resume=FREE,
            bridge=reads("model.cpu_offloading_num_layers"), nemo2=reads("model.config.cpu_offloading_num_layers")),
    Setting("moe.dispatcher", "alltoall|deepep|hybridep", "What carries tokens to their experts.",
            default=PRESET, when_null="alltoall", resume=FREE,
            bridge=reads("model.moe_flex_dispatcher_backend"), nemo2=sets("model.config.moe_enable_deepep")),
    Setting("moe.overlap", "bool", "Overlap the experts' all-to-all with computation.",
            default=PRESET, resume=FREE,
            bridge=reads("comm_overlap.overlap_moe_expert_parallel_comm"),
            nemo2=Refused("NeMo 2 has no schedule for it; unset it, or use the bridge engine")),
    Setting("deterministic", "bool", "Use kernels that repeat bit for bit, at a cost in speed.",
            default=False, resume=FREE, bridge=YES, nemo2=sets("trainer.deterministic")),
    Setting("dryRun", "bool", "Have the trainer write its configuration to the artifact folder, and exit.",
            default=False, field="dry_run", resume=FREE, bridge=YES, nemo2=YES),

    Setting("data.raw", "list",
            "Text for pre-training: files, folders, patterns or hf://datasets/ORG/NAME. A weight may come before each.",
            ends_in="data.raw", resume=DATA_ORDER, all_engines=True),
    Setting("data.chat", "list",
            "Conversations for a fine-tune, or pairs for dpo: files, folders, patterns or hf://datasets/ORG/NAME.",
            ends_in="data.chat", resume=DATA_ORDER, all_engines=True),
    Setting("data.textField", "text", "The field of raw's records that holds the text.",
            default="text", field="data.text_field", resume=FREE, all_engines=True),
    Setting("data.separator", "text", "The token that ends each document of raw, or its id.",
            default=Derived("the tokenizer's end of text, and not a chat model's end of turn"), field="data.separator",
            resume=FREE, all_engines=True),
    Setting("data.order", "stream|megatron",
            "stream reads each document once before any twice, and goes on where it was after any change. megatron "
            "shuffles over the whole run, as Megatron-LM does.",
            default=Derived("stream in train mode, unless the run began in the other order"), ends_in="data.order",
            resume=DATA_ORDER, bridge=YES),
    Setting("data.maskDocuments", "bool", "In pre-training, keep attention within each document.",
            default=False, field="data.mask_documents", resume=FREE, bridge=YES),
    Setting("data.heldOut", "number", "The share of chat, or of a stream's text, that is kept for validation.",
            default=Derived("0.05 of chat; 0.001 of text, if the run validates on it"), field="data.held_out",
            resume=FREE, all_engines=True),
    Setting("data.maxBadRecords", "whole",
            "Leave out up to this many bad records of raw or chat, and name them. One more ends the run.",
            default=0, field="data.max_bad_records", resume=FREE, all_engines=True),
    Setting("data.pods", "count", "How many pods tokenise raw or chat.", default=1, resume=FREE, all_engines=True),
    Setting("data.paths", "list",
            "Prefixes of Megatron's .bin and .idx files on a mount. A weight may come before each.",
            ends_in="data.paths", resume=DATA_ORDER, all_engines=True),
    Setting("data.indexFolder", "path", "A shared, writable folder for the index of Megatron's order.",
            default=Derived("data-index/ in the checkpoint folder, else in the artifact folder"), resume=FREE,
            bridge=YES, nemo2=sets("data.index_mapping_dir")),
    Setting("data.tokenizer", "text", "A Hugging Face name, or a folder or SentencePiece .model file on a mount.",
            default=Derived("that of the weights"), ends_in="data.tokenizer", resume=ORIGIN, all_engines=True),
    Setting("data.allowMock", "bool", "Let train mode run on mock data, for a rehearsal.",
            default=False, resume=FREE, all_engines=True),

    Setting("validation.interval", "whole", "Steps between validations. 0 turns them off.",
            default=Derived("a tenth of the steps, at most 1000"), resume=FREE,
            bridge=reads("validation.eval_interval", "train.eval_interval"), nemo2=sets("trainer.val_check_interval"),
            smoke=reads("validation.eval_interval")),
    Setting("validation.batches", "whole",
            "Global batches in each validation. On bridge, it bounds the tokens that are scored of the sources.",
            default=Derived("one for every 50 steps of the interval, from 1 to 10; in dpo enough for 500 pairs"),
            resume=FREE,
            bridge=reads("validation.eval_iters", "train.eval_iters"), nemo2=sets("trainer.limit_val_batches"),
            smoke=reads("validation.eval_iters")),
    Setting("validation.paths", "list", "Prefixes of .bin and .idx files to validate on, written like data.paths.",
            default=Derived("what data.heldOut holds out"), resume=FREE, bridge=YES, nemo2=YES),
    Setting("validation.sets", "lists",
            "More to validate on, as name: [files, folders or patterns] of text or chat. Each set gets its own loss.",
            resume=FREE, bridge=YES),

    Setting("checkpoint.folder", "path", "Where to save and resume, on a bucket or PVC.",
            default=Derived("checkpoints/ in the artifact folder"), resume=FREE, bridge=reads("checkpoint.save"),
            nemo2=reads("log.ckpt.dirpath"), smoke=reads("checkpoint.save"), custom=YES),
    Setting("checkpoint.interval", "count", "Steps between saves.",
            default=Derived("the interval that loses least to saves and faults, and at least ten saves in a run"),
            resume=FREE, bridge=reads("checkpoint.save_interval"), nemo2=reads("log.ckpt.every_n_train_steps"),
            smoke=reads("checkpoint.save_interval"), custom=YES),
    Setting("checkpoint.keep", "integer",
            "How many of the newest checkpoints to keep: at least 2, or -1 for all. Unless you set it, a long run "
            "also keeps a few from the last day.",
            default=3, resume=FREE, bridge=reads("checkpoint.most_recent_k"), nemo2=reads("log.ckpt.save_top_k"),
            smoke=reads("checkpoint.most_recent_k")),
    Setting("checkpoint.keepEvery", "count", "Also keep the first checkpoint at or after each multiple of this step.",
            field="checkpoint.keep_every", resume=FREE, all_engines=True),
    Setting("checkpoint.async", "bool", "Write checkpoints in the background.",
            default=Derived("on in train mode, unless with FSDP"), resume=FREE,
            bridge=reads("checkpoint.async_save"), smoke=reads("checkpoint.async_save"),
            nemo2=Refused("its saves always block; unset it, or use the bridge engine")),
    Setting("checkpoint.step", "count",
            "Go back to this step, once, and set newer checkpoints aside. While folder is empty, it is the step of "
            "loadFrom to load.",
            default=Derived("the newest"), when_null=0, resume=FREE, all_engines=True,
            bridge=reads("checkpoint.ckpt_step")),
    Setting("checkpoint.rollbackId", "text",
            "Change it to go back to the same step again. `pilothouse rollback` sets it.",
            resume=FREE, all_engines=True),
    Setting("checkpoint.changeId", "text",
            "Set it to something new to go on, once, with other data, seed, batch or length. `pilothouse update` "
            "sets it.",
            field="checkpoint.change_id", resume=FREE, all_engines=True, custom=YES),
    Setting("checkpoint.skipSteps", "words", 'Steps whose batches are passed over, such as "1200-1260 1300".',
            resume=FREE, bridge=YES, smoke=sets("train.skip_steps"),
            nemo2=Refused("NeMo 2 cannot pass over a batch; unset it, or use the bridge engine")),
    Setting("checkpoint.takeOver", "bool", "Go on in a folder that holds another owner's checkpoints.",
            default=False, field="checkpoint.take_over", resume=FREE, all_engines=True, custom=YES),
    Setting("checkpoint.reshardable", "bool",
            "Save so that Megatron-Bridge without Pilothouse can resume under another TP or PP, which is slower. "
            "nemo2 and smoke always do.",
            default=False, field="checkpoint.reshardable", resume=FREE, all_engines=True,
            bridge=sends("checkpoint.dist_ckpt_optim_fully_reshardable")),
    Setting("checkpoint.loadFrom", "path",
            "Another run's checkpoint folder, or one iter_N in it. The run resumes from there until it has saved.",
            when_null="", resume=FREE, bridge=reads("checkpoint.load"), nemo2=reads("resume.resume_from_directory"),
            smoke=reads("checkpoint.load")),
    Setting("checkpoint.inherit", "schedule|optimizer|weights",
            "What to take from loadFrom: the weights; those and the optimizer; or those and the schedule's position. "
            "With weights, the steps count from 1 again.",
            default=Derived("schedule"), field="checkpoint.inherit", resume=ORIGIN, bridge=YES, smoke=YES),
    Setting("checkpoint.branch", "bool",
            "Count steps, tokens, epochs and decay from the step of loadFrom, and go on at its rate. "
            "`pilothouse branch` sets it.",
            default=False, field="checkpoint.branch", resume=ORIGIN, bridge=YES, smoke=YES),
    Setting("checkpoint.pretrained", "path",
            "A checkpoint whose weights to start from, without its optimizer. It replaces the import stage.",
            ends_in="checkpoint.pretrained", when_null="", resume=ORIGIN,
            bridge=reads("checkpoint.pretrained_checkpoint"), nemo2=reads("resume.restore_config.path"),
            smoke=reads("checkpoint.pretrained_checkpoint")),

    Setting("finetune.folder", "path", "A shared folder for the imported model and the prepared data.",
            default=Derived("workload.nemoHome, else finetune/ (prepared/ in pre-training) in the artifact folder"),
            resume=FREE, all_engines=True),
    Setting("finetune.source", "text", "The same as training.weights, for fine-tunes.",
            resume=ORIGIN, all_engines=True),
    Setting("finetune.import", "bool", "Run the import stage.",
            default=Derived("on, unless checkpoint.pretrained is set"), resume=FREE, all_engines=True),
    Setting("finetune.prepareData", "bool", "Run the data stage.", default=True, resume=FREE, all_engines=True),
    Setting("finetune.train", "bool", "Run the training. With false only the model and the data are prepared.",
            default=True, resume=FREE, all_engines=True),
    Setting("finetune.prepared", "bool",
            "Leave out the import and data stages, because they have run.",
            default=False, resume=FREE, all_engines=True),

    Setting("dpo.beta", "number", "How closely the model is held to the weights that it starts from.",
            default=0.1, field="dpo.beta", resume=FREE, bridge=sets("dpo.reference_policy_kl_penalty")),
    Setting("dpo.lora", "bool", "Train an adapter, and not all the weights.",
            default=False, field="dpo.lora", resume=TENSORS, bridge=YES),

    Setting("export.enabled", "bool", "Run the export stage.",
            default=Derived("on whenever folder or merge is set"), resume=FREE, all_engines=True),
    Setting("export.folder", "text", "Where to write the model, on a bucket or PVC.",
            default=Derived("export/ in the artifact folder"), resume=FREE, all_engines=True),
    Setting("export.merge", "bool", "After LoRA, write a whole model and not an adapter.",
            default=Derived("only if PEFT could not load the adapter, or would not stop at the end of its answers"),
            resume=FREE, all_engines=True),
    Setting("export.average", "list",
            "Export the mean of these checkpoints: steps, or paths on a mount. `pilothouse export --average` sets it.",
            resume=FREE, bridge=YES),
    Setting("export.step", "whole",
            "The checkpoint to export. 0 is the weights that the run started from. `pilothouse export --step` sets it.",
            default=Derived("the last"), resume=FREE, all_engines=True),

    Setting("evaluation.tasks", "words", "lm-eval's names of tasks or groups, such as [hellaswag, mmlu].",
            resume=FREE, bridge=YES),
    Setting("evaluation.taskFolder", "text", "A folder on a mount with your own task files.", resume=FREE, bridge=YES),
    Setting("evaluation.every", "text",
            "Also score the first checkpoint at or after each multiple of these steps, or of tokens such as 50B.",
            resume=FREE, bridge=YES),
    Setting("evaluation.reference", "text",
            "Another run's folder, as gs://… or on a mount. Falling clearly behind it at equal tokens raises an alert.",
            resume=FREE, bridge=YES),

    Setting("profile.nsys", "bool", "Profile with Nsight Systems.",
            default=False, field="profile.nsys", resume=FREE, bridge=sets("profiling.use_nsys_profiler"), nemo2=YES),
    Setting("profile.pytorch", "bool", "Profile with the PyTorch profiler.",
            default=False, field="profile.pytorch", resume=FREE,
            bridge=sets("profiling.use_pytorch_profiler"), nemo2=YES),
    Setting("profile.memory", "bool", "Take a snapshot of CUDA's memory.",
            default=False, field="profile.memory", resume=FREE,
            bridge=sets("profiling.record_memory_history"), nemo2=YES),
    Setting("profile.startStep", "whole", "Profiling begins after this step, also on a resumed run.",
            default=5, field="profile.start_step", resume=FREE, bridge=sets("profiling.profile_step_start"), nemo2=YES),
    Setting("profile.endStep", "count", "The last step to profile.",
            default=Derived("one after startStep"), resume=FREE, bridge=sets("profiling.profile_step_end"), nemo2=YES),
    Setting("profile.ranks", "words", "The ranks to profile.",
            default=("0",), resume=FREE, bridge=sets("profiling.profile_ranks"), nemo2=YES),
    Setting("tensorboard", "bool", "Write TensorBoard events to the artifact folder.",
            default=False, field="tensorboard", resume=FREE,
            bridge=sets("logger.tensorboard_dir"), nemo2=sets("log.tensorboard")),
    Setting("wandb.project", "text", "The project.", field="wandb.project", resume=FREE,
            bridge=sets("logger.wandb_project"), nemo2=sets("log.wandb.project")),
    Setting("wandb.name", "text", "The run's name.",
            default=Derived("the release's name, and for a benchmark its layout"), field="wandb.name", resume=FREE,
            bridge=sets("logger.wandb_exp_name"), nemo2=sets("log.wandb.name")),
    Setting("wandb.entity", "text", "The team or user.",
            default=Derived("that of the key"), field="wandb.entity", resume=FREE,
            bridge=sets("logger.wandb_entity"), nemo2=sets("log.wandb.entity")),
)
# fmt: on


def _shape(name: str, key: str, *engines: str) -> Setting:
    """A size of the model, which only an override changes. The chart applies it, as it checks the layout against it."""
    prefixes = {"bridge": "model", "smoke": "model", "nemo2": "model.config"}
    columns: dict[str, Any] = {engine: reads(f"{prefixes[engine]}.{key}") for engine in engines}
    return Setting(f"model.{name}", "count", "", resume=TENSORS, is_value=False, **columns)


_SHAPE = (
    _shape("layers", "num_layers", "bridge", "nemo2", "smoke"),
    _shape("hidden", "hidden_size", "bridge", "nemo2", "smoke"),
    _shape("ffn", "ffn_hidden_size", "bridge", "nemo2", "smoke"),
    _shape("heads", "num_attention_heads", "bridge", "nemo2", "smoke"),
    _shape("kvGroups", "num_query_groups", "bridge", "nemo2", "smoke"),
    _shape("headDim", "kv_channels", "bridge", "nemo2"),
    _shape("vocab", "vocab_size", "bridge", "smoke"),
    _shape("experts", "num_moe_experts", "bridge", "nemo2"),
    _shape("topk", "moe_router_topk", "bridge", "nemo2"),
    _shape("expertFfn", "moe_ffn_hidden_size", "bridge", "nemo2"),
)
SETTINGS = {setting.key: setting for setting in (*_ROWS, *_SHAPE)}


def value_in(run: object, setting: Setting) -> Any:
    """What the setting's field holds. None if the run lacks that part, as a run with no model does."""
    value = run
    for name in (setting.field or setting.ends_in).split("."):
        value = getattr(value, name, None)
    return value


def settings_by_override(engine: str) -> dict[str, Setting]:
    """The trainer's keys whose overrides count as a setting, so that checks, variables and flags agree with them."""
    found = {}
    for setting in SETTINGS.values():
        column = setting.on(engine)
        if isinstance(column, Applied) and column.read_back:
            found.update(dict.fromkeys(column.keys, setting))
    return found


def sent_as_they_are(run: object, engine: str) -> list[tuple[Setting, str, Any]]:
    """Each setting that `sends` its value to a key of this engine, with that key and the value, unless it is off."""
    found = []
    for setting in SETTINGS.values():
        column = setting.on(engine)
        if isinstance(column, Applied) and column.automatic:
            value = value_in(run, setting)
            if value is not None and value is not False:
                found.append((setting, column.keys[0], value))
    return found
