"""The flags that set chart values: our own, and those of NeMo's performance scripts with their short forms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pilothouse.errors import InputError

TRUE = ("true", "1", "t", "yes", "y", "on")
FALSE = ("false", "0", "f", "no", "n", "off")
FP8_RECIPES = {"ds": "fp8_ds", "cs": "fp8_cs", "mxfp8": "fp8_mx", "mx": "fp8_mx", "ss": "fp8_sc", "sc": "fp8_sc"}


@dataclass(frozen=True)
class Flag:
    names: str  # separated by spaces
    key: str  # the value that it sets
    kind: str = "text"  # text, list (comma-separated), bool (takes a word) or switch (takes none)
    env: str | None = None
    help: str = ""

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def parameter(self) -> str:
        return "flag_" + self.name.strip("-").replace("-", "_")


CLUSTER_FLAGS = (
    Flag("--queue --account -a", "queue", env="PILOTHOUSE_QUEUE", help="The Kueue LocalQueue that the run waits in."),
    Flag(
        "--bucket",
        "artifacts.bucket",
        env="PILOTHOUSE_BUCKET",
        help="The bucket for the run's logs and checkpoints: NAME or gs://NAME/PREFIX.",
    ),
    Flag(
        "--hf-token-secret --hf-secret --token-secret",
        "workload.hfTokenSecret",
        env="PILOTHOUSE_HF_TOKEN_SECRET",
        help="The Kubernetes Secret that holds a Hugging Face token: NAME or NAME/KEY.",
    ),
    Flag(
        "--service-account",
        "workload.serviceAccountName",
        env="PILOTHOUSE_SERVICE_ACCOUNT",
        help="The Kubernetes service account that the pods run as.",
    ),
)
NEMO_FLAGS = (
    Flag("--num_gpus --gpus -ng", "workload.gpus"),
    Flag("--gpus_per_node -gn", "workload.gpusPerNode"),
    Flag(
        "--compute_dtype -c",
        "training.precision",
        help="The precision: bf16, fp8 (with --fp8_recipe), or a name such as fp8_mx.",
    ),
    Flag(
        "--fp8_recipe",
        "training.precision",
        help="The kind of FP8: cs, mxfp8, ss or ds. The default, ds, works only on the nemo2 engine.",
    ),
    Flag("--tensor_parallel_size -tp", "training.parallelism.tp"),
    Flag("--pipeline_parallel_size -pp", "training.parallelism.pp"),
    Flag("--context_parallel_size -cp", "training.parallelism.cp"),
    Flag("--virtual_pipeline_parallel_size -vp", "training.parallelism.vp"),
    Flag("--expert_parallel_size -ep", "training.parallelism.ep"),
    Flag("--expert_tensor_parallel_size -et", "training.parallelism.etp"),
    Flag("--micro_batch_size -mb", "training.microBatchSize"),
    Flag("--global_batch_size -gb", "training.globalBatchSize"),
    Flag("--max_steps -ms", "training.steps"),
    Flag(
        "--finetuning",
        "training.task",
        help="Fine-tune with sft, lora or dpo. NeMo also calls this -f, but here -f names a values file.",
    ),
    Flag("--cuda_graphs -cg", "training.cudaGraphs", "bool"),
    Flag("--use_mcore_fsdp -fsdp", "training.fsdp", "bool"),
    Flag("--use_user_buffer_registration -ubr", "training.userBuffers", "bool"),
    Flag("--use_sharp -sharp", "training.sharp", "bool", help="Cannot be turned on, because GKE has no SHARP."),
    Flag("--recompute_layers -rl", "training.recompute.layers"),
    Flag("--recompute_modules -rm", "training.recompute.modules", "list"),
    Flag("--activation_offload_layers -ol", "training.offloadLayers"),
    Flag("--enable_nsys -en", "training.profile.nsys", "switch"),
    Flag("--enable_memory_profile -em", "training.profile.memory", "switch"),
    Flag("--tensorboard -tb", "training.tensorboard", "switch"),
    Flag("--wandb -wd", "training.wandb.project", "switch", help="Log to Weights & Biases. Needs --wandb_prj_name."),
    Flag("--wandb_prj_name -wdp", "training.wandb.project"),
    Flag("--wandb_job_name -wdj", "training.wandb.name"),
    Flag("--wandb_key -wdk", "workload.wandbKey"),
    Flag("--hf_token -hf", "workload.hfToken"),
    Flag("--nemo_home -nh", "workload.nemoHome"),
    Flag("--custom_mounts -cm", "volumes.mounts", "list"),
    Flag(
        "--log_dir -l",
        "artifacts.folder",
        help="Where the run writes its files: a folder on a mount, or gs://BUCKET/PREFIX.",
    ),
    Flag("--time_limit -t", "workload.timeLimit"),
    Flag("--container_image -i", "workload.image"),
    Flag("--partition -p", "targetNodepools", "list"),
)


def values_from(given: Mapping[Flag, str | bool]) -> dict[str, Any]:
    """The values that the given flags set, by dotted key."""
    named = {flag.name: text for flag, text in given.items()}
    values = {flag.key: _value(flag, text) for flag, text in given.items() if flag.name != "--wandb"}
    if "--wandb" in named and "--wandb_prj_name" not in named:
        raise InputError("--wandb needs a project; add --wandb_prj_name NAME")
    limit = str(named.get("--time_limit"))
    if limit.isdecimal():
        raise InputError(
            f"--time_limit {limit} has no unit (Slurm reads minutes, Kubernetes seconds); write {limit}m or {limit}s"
        )
    if str(named.get("--log_dir")).startswith("gs://"):
        if "--bucket" in named:
            raise InputError("--bucket and --log_dir both name a bucket; keep one")
        values["artifacts.bucket"] = values.pop("artifacts.folder")
    dtype = str(named.get("--compute_dtype", "")).lower()
    if "--fp8_recipe" in named or dtype == "fp8":
        recipe = str(named.get("--fp8_recipe", "ds")).lower()
        if dtype not in ("", "fp8"):
            raise InputError(f"--fp8_recipe {recipe} needs --compute_dtype fp8, not {dtype}; drop one of them")
        if recipe not in FP8_RECIPES:
            raise InputError(f"--fp8_recipe {recipe} is unknown; use ds, cs, mxfp8 or ss")
        values["training.precision"] = FP8_RECIPES[recipe]
    return values


def _value(flag: Flag, text: str | bool) -> Any:
    if isinstance(text, bool):
        return text
    if flag.kind == "list":
        return [item.strip() for item in text.split(",") if item.strip()]
    if flag.kind == "bool":
        if text.lower() not in TRUE + FALSE:
            raise InputError(f"{flag.name} {text}: write true or false")
        return text.lower() in TRUE
    return text.strip()


def spell_out(argv: list[str]) -> list[str]:
    """Let `-fsdp` stand for `-fsdp true`, and `-pp8` for `-pp 8`, which the parser would read as `-p p8`."""
    kinds = {name: flag.kind for flag in NEMO_FLAGS for name in flag.names.split()}
    words: list[str] = []
    for word, following in zip(argv, [*argv[1:], "-"], strict=False):
        if word == "--":
            return [*words, *argv[argv.index("--") :]]
        name = word.rstrip("0123456789")
        if name != word and name in kinds:
            words += [name, word.removeprefix(name)]
        elif kinds.get(word) == "bool" and following.startswith("-"):
            words += [word, "true"]
        else:
            words.append(word)
    return words
