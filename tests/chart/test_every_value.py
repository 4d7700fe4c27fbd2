"""No value is silently dropped: on each engine it has an effect, or it is refused.

A new value needs a line here only for a special sample, for values that it goes with, or if only the pod reads it.
"""

import base64
import dataclasses
import json
import re
import shutil

import generate_values
import pytest
import yaml

from pilothouse.clients import helm
from pilothouse.clients.request import Request
from pilothouse.paths import CHART, RUNTIME
from pilothouse_pod.engines import trainer_command
from pilothouse_pod.engines.command import PodFacts, network_env, platform_env, profiler
from pilothouse_pod.engines.stage_commands import stage_command
from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.allocation import Allocation
from pilothouse_pod.spec.engines import ENGINES
from pilothouse_pod.spec.resolve import resolve, resolve_json
from pilothouse_pod.spec.settings import SETTINGS
from support.commands import chart

VALUES = generate_values.read_values((CHART / "values.yaml").read_text())
KINDS = {".".join(value.path): value.kind for value in VALUES if value.kind}
del KINDS["phases"], KINDS["phase"], KINDS["ofPhases"]  # which make several runs; test_programme.py has them
BASE = {"artifacts.bucket": "logs", "queue": "q", "checks.layout": False}
BASES = {
    "bridge": {"training.model": "llama3_8b", "training.precision": "bf16"},
    "nemo2": {"training.model": "llama3_8b"},
    "smoke": {"training.model": "tiny_llama"},
    "custom": {"workload_launcher": "exit 0"},
}
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 4, "hidden_size": 64}
CONFIG |= {"intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 256}
ENV = [{"name": "A", "value": "b"}]
SAMPLES_BY_KIND = {
    **dict.fromkeys(("count", "count-or-none", "whole", "integer"), (2, 8)),
    **dict.fromkeys(("bool", "bool-or-text"), (True, False)),
    **dict.fromkeys(("text", "dns-name", "secret", "file-name"), ("other",)),
    "number": (0.001,),
    "port": (7000,),
    "duration": ("7h",),
    "quantity": ("1Gi",),
    "path": ("/artifacts/other",),
    "words": ("other",),
    "list": (["/artifacts/other"],),
    "lists": ({"other": ["/artifacts/other"]},),
    "labels": ({"a": "b"},),
    "objects": ([{"name": "a"}],),
    "envs": (ENV,),
    "gcs-mounts": ([{"bucketName": "other", "mountPath": "/other"}],),
    "pvc-mounts": ([{"claimName": "other", "mountPath": "/other"}],),
}
SAMPLES = {  # a pattern of keys -> values, of which one must have an effect
    "platform": ("a4",),
    "known": ('{"settings": {"globalBatchSize": "512"}}',),
    "training.engine": ("smoke", "probe"),
    "training.model": ("llama3_70b",),
    "training.modelConfig": (json.dumps(CONFIG),),
    "training.(weights|finetune.source|data.tokenizer)": ("org/other",),
    "training.precision": ("fp8_cs", "bf16"),
    "training.variant": ("v1", "128gpus"),
    "training.tokens": ("1B",),
    "training.plugin": ("callbacks = []",),
    "training.decay": (0.5,),
    "training.rope.(base|yarnFactor)": (8,),
    "training.parallelism.layout": ("Et*40|t*40L",),
    "training.cudaGraphScope": ("attn", "full_iteration"),
    "training.recompute.modules": ("mlp",),
    "training.checkpoint.skipSteps|training.profile.ranks": ("3",),
    "training.export.average": (["1", "2"],),
    "training.evaluation.every": (20,),
    "training.evaluation.(taskFolder|reference)": ("/artifacts/other",),
    "training.export.folder": ("/artifacts/other",),
    "training.profile.(start|end)Step": (2, 8),
    "workload.gpus": (128,),
    "workload.(default)?[aA]rguments": (["optimizer.lr=0.5"], ["optim.config.lr=0.5"]),
    "workload.resources": ({"requests": {"cpu": "2"}},),
    "(volumes|site).mounts": (["claim:/other"],),
    "network.subnetworks": ("a,b",),
    "network.(gib|plugin|daemon)Version": ("v1.0.17",),
    "network.ncclTunerConfig": ("/other",),
    "network.dnsConfig.nameservers": ("10.0.0.1",),
    "tasSettings.topologyRequest": ({"kueue.x-k8s.io/required-topology": "block"},),
    "affinity": ({"podAffinity": {}},),
    "resilience.onLossSpike": ("rollback", "alert"),
}
SAVES = {"training.checkpoint.interval": 10}
RAW, PATHS = {"training.data.raw": ["/artifacts/raw"]}, {"training.data.paths": ["/artifacts/c4"]}
TOKENIZER = {"training.data.tokenizer": "org/model"}
SFT = {"training.task": "sft"}
BESIDE = {  # a pattern of keys -> the values without which they do not apply
    "workingFolder": {"embedded": True, "training.data.raw": ["raw"], **TOKENIZER},
    "estimating": {"training.model": "gpt3_5b", "training.parallelism.tp": 1},
    "training.mode": {"training.data.allowMock": True},
    "training.modelConfig": {"training.model": None, "training.parallelism.tp": 1},
    "training.variant": {"training.model": "deepseek_v3"},
    "training.tokens": {"training.globalBatchSize": 256, "training.sequenceLength": 1024},
    "training.rope.(yarnFactor|originalLength)": {"training.rope.yarnFactor": 4, "training.rope.originalLength": 64},
    "training.trustRemoteCode": {"training.weights": "org/model"},
    "training.cudaGraphScope": {"training.cudaGraphs": True},
    "training.moe.*": {"training.model": "qwen3_30b_a3b", "platform": "a3ultra"},
    "training.data.(textField|separator|maxBadRecords|pods)": RAW | TOKENIZER,
    "training.data.(order|maskDocuments)": PATHS,
    "training.data.raw": TOKENIZER,
    "training.data.chat": SFT | TOKENIZER,
    "training.epochs": SFT | TOKENIZER | {"training.mode": "train", "training.data.chat": ["/artifacts/chat"]},
    "training.data.heldOut": SFT | TOKENIZER | {"training.data.chat": ["/artifacts/chat"]},
    "training.data.tokenizer": RAW | TOKENIZER,
    "training.(data.indexFolder|validation.paths)": PATHS,
    "training.validation.sets": PATHS | TOKENIZER,
    "training.data.allowMock": {"training.mode": "train"},
    "training.checkpoint.(inherit|branch)": SAVES | {"training.checkpoint.loadFrom": "/artifacts/other/iter_0000010"},
    "training.checkpoint.rollbackId": SAVES | {"training.checkpoint.step": 5},
    "training.checkpoint.(keep.*|async|step|takeOver|reshardable|loadFrom)": SAVES,
    "training.finetune.import": SFT | {"training.finetune.train": False},
    "training.finetune.*|controller.image": SFT,
    "training.dpo.*": TOKENIZER
    | {"training.task": "dpo", "training.data.chat": ["/artifacts/pairs"], "training.mode": "benchmark"}
    | {"training.parallelism.tp": 1},
    "training.export.merge": SAVES
    | {"training.task": "lora", "training.parallelism.tp": 1, "training.export.enabled": True},
    "training.export.step": SAVES | {"training.export.enabled": True},
    "training.export.average": SAVES
    | SFT
    | {"training.export.enabled": True, "training.finetune": {"train": False, "prepared": True}},
    "training.export.*": SAVES,
    "evaluator.*": SAVES | PATHS | TOKENIZER | {"training.evaluation.tasks": "piqa"},
    "training.evaluation.tasks": SAVES | PATHS | TOKENIZER,
    "training.evaluation.*": SAVES | PATHS | TOKENIZER | {"training.evaluation.tasks": "piqa"},
    "training.profile.(startStep|endStep|ranks)": {"training.profile.nsys": True},
    "training.wandb.project": {"workload.wandbKeySecret": "key"},
    "training.wandb.*": {"training.wandb.project": "p", "workload.wandbKeySecret": "key"},
    "workload.configPath": {"workload_config": "a: b"},
    "workload.runScript": {"run_script_config": "pass"},
    "workload.psSidecarImage": {"volumes.psVolumes": True},
    "volumes.gcsVolumes": {"volumes.gcsMounts": SAMPLES_BY_KIND["gcs-mounts"][0]},
    "network.(pluginVersion|daemonVersion|ncclBuildType)": {"platform": "a3mega"},
    "capacity.lease": {"platform": "a4", "capacity.type": "flex-start", **SAVES},
    "resilience.maxRollbacks": SAVES | {"resilience.onLossSpike": "rollback", "workload.max_workload_restarts": 5},
    "checks.layout": {"workload.gpus": 130},
    "probe.*": {"checks.probe": True},
}
# Fields of the run that change no command and no manifest, because the pod's own code acts on them.
READ_IN_THE_POD = (
    *("max_bad_records", "keep", "keep_every", "step", "rollback_id", "take_over", "interval", "publish_every_s"),
    *("watchdog", "dns_timeout_s", "startup_timeout_s", "step_timeout_s", "save_timeout_s", "step_time_s"),
    *("max_attempts_without_progress", "max_rollbacks", "straggler_report_s", "stop_at_uptime_s", "image_nccl"),
    *("check_artifacts", "check_hardware", "check_masked_failure", "check_settings", "check_early_stop"),
    *("enabled", "timeout_s", "burn_in_s", "racks", "trust_remote_code", "check_export", "check_checkpoints"),
    *("average", "change_id", "epochs", "tasks", "every", "task_folder", "reference"),
)
# The custom engine's launcher is the user's. These describe its run to the watchdog and to reports.
DESCRIBE_A_CUSTOM_RUN = ("model", "precision", "steps", "global_batch_size", "sequence_length", "task", "arguments")
NOTHING_TO_CHANGE = {  # a pattern of "engine key" -> why no sample can have an effect
    "(nemo2|smoke) training.checkpoint.reshardable": "its checkpoints always are",
    "smoke training.data.allowMock": "its data is made up anyway",
    "smoke training.model": "it has one model, and refuses the others",
    "(smoke|custom|probe) (trial|estimating|workingFolder)": "the command sets these for every engine",
    "(custom|probe) controller.image": "its runs have one stage, and a team's values may name the image for all",
    "(custom|probe) known": "the command sets it only for an engine whose checkpoints it can read",
    r"probe (checks|metrics|resilience|capacity)\..*": "it is laid over a run's values, and these watch the training",
}
BATCH = """
{{- range .Values.documents }}
  {{- $root := dict "Values" (mergeOverwrite (omit $.Values "documents" | deepCopy) (fromYaml .)) }}
  {{- $_ := merge $root (pick $ "Release" "Chart" "Files" "Subcharts") }}
  {{- if contains "refused" (include "pilothouse.resolve" $root) }}
- null
  {{- else }}
- [{{ toJson $root.Values.resolved.allocation | b64enc }}, {{ include "manifests" $root | sha256sum | quote }}]
  {{- end }}
{{- end }}
"""


def matching(table, key):
    return next((found for pattern, found in table.items() if re.fullmatch(pattern, key)), None)


def samples_of(key):
    kind = KINDS[key]
    return matching(SAMPLES, key) or (kind.split("|") if "|" in kind else SAMPLES_BY_KIND[kind])


@pytest.fixture(scope="module")
def render_all(tmp_path_factory):
    """Hundreds of renders in one call of Helm. Each gives the run and a hash of the manifests, or None if refused."""
    ignored = shutil.ignore_patterns(RUNTIME.name, "values.schema.json", "NOTES.txt")
    copy = shutil.copytree(CHART, tmp_path_factory.mktemp("batch") / CHART.name, ignore=ignored)
    manifests = ""
    for file in sorted(copy.glob("templates/*.yaml")):
        if file.stem not in ("configmap-run", "configmap-values", "configmap-runtime", "configmap-fixed"):
            manifests += file.read_text()
        file.unlink()
    helpers = '{{ define "pilothouse.failOn" }}{{ if . }}refused{{ end }}{{ end }}{{ define "manifests" }}'
    (copy / "templates/all.yaml").write_text(helpers + manifests + "{{ end }}results:" + BATCH)

    def render(cases):
        documents = [Request(name="").with_values(case).documents[0] for case in cases]
        text = helm.template(Request(name="run").with_values({"documents": documents}), copy)
        for result in yaml.load(text, yaml.CSafeLoader)["results"]:
            run = result and resolve_json(base64.b64decode(result[0]))
            yield (run, result[1]) if run and not run.refusals else None

    return render


def words_of(run):
    """All that the trainer and the stages are told."""
    facts = PodFacts(resumes=not run.checkpoint.load_from)
    stages = [stage_command(run, stage.name, run.arguments, facts) for stage in run.stages if not stage.trains]
    return repr(
        (trainer_command(run, run.arguments, facts), stages, profiler(run, 0, ""), platform_env(run), network_env(run))
    )


def read_fields(record, names):
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if field.name in names:
            yield field.name, value
        elif dataclasses.is_dataclass(value) and field.name != "validation":
            yield from read_fields(value, names)


def outcome(before, after):
    if not after:
        return "refused"
    if not before:
        return "effect"  # it lifts a refusal
    names = READ_IN_THE_POD + (DESCRIBE_A_CUSTOM_RUN if before[0].engine == "custom" else ())
    seen = [(manifests, words_of(run), list(read_fields(run, names))) for run, manifests in (before, after)]
    if seen[0] != seen[1]:
        return "effect"
    said = [notice for notice in after[0].notices if "no effect" in notice]
    return "notice" if said else "dropped"


@pytest.mark.parametrize("engine", [engine.name for engine in ENGINES])
def test_every_value_has_an_effect_or_is_refused(engine, render_all):
    base = BASE | BASES.get(engine, {}) | {"training.engine": engine}
    contexts = {key: base | (matching(BESIDE, key) or {}) for key in KINDS}
    cases = [*contexts.values(), *(contexts[key] | {key: value} for key in KINDS for value in samples_of(key))]
    cases = {json.dumps(case): case for case in cases}
    rendered = dict(zip(cases, render_all(cases.values()), strict=True))

    wrong = {}
    for key, context in contexts.items():
        before = rendered[json.dumps(context)]
        results = [rendered[json.dumps(context | {key: value})] for value in samples_of(key)]
        outcomes = {outcome(before, after) for after in results}
        setting = SETTINGS.get(key.removeprefix("training.")) if key.startswith("training.") else None
        if setting and engine != "probe" and setting.works_on(engine) and key != "training.sharp":
            allowed = {"effect"}
            words = " ".join(words_of(after[0]) for after in results if after)
            keys = setting.on(engine).keys
            if keys and not setting.on(engine).read_back and not any(name in words for name in keys):
                wrong[key] = f"the table names {keys}, which the command lacks"
        elif engine == "probe" or (setting and engine == "custom"):
            allowed = {"refused", "notice", "effect"}  # these run no trainer of ours, and say that it has no effect
        else:
            allowed = {"refused"} if setting else {"refused", "effect"}
        if not outcomes & allowed and not matching(NOTHING_TO_CHANGE, f"{engine} {key}"):
            wrong[key] = outcomes
    assert not wrong, "\n".join(map(str, wrong.items()))


def test_the_pod_does_read_the_fields_that_are_left_to_it():
    files = [path for path in RUNTIME.rglob("*.py") if path.parent.name != "spec"]
    read = set(re.findall(r"\.(\w+)", " ".join(path.read_text() for path in files)))
    assert set(READ_IN_THE_POD) <= read


def test_a_value_that_the_table_lacks_is_refused():
    data = json.loads(yaml.safe_load(chart().source("configmap-run.yaml"))["data"]["allocation.json"])
    data["settings"]["gradientClipping"] = "1.0"
    assert "training.gradientClipping" in resolve(jsonform.load(Allocation, data)).refusals[0]
