"""A rehearsal up to the start of its pods: the real values, the shrunk model, the sample and the copy's values."""

import array
import gzip
import json
from pathlib import Path

import numpy
import pytest
from model_configs import LLAMA3, REAL, UNSIZED, for_transformers, written

from pilothouse import api
from pilothouse.local import bridge, library
from pilothouse.local.machine import Machine
from pilothouse.local.runner import local_request
from pilothouse.rehearsal import bucket_heads, made_up, procedure
from pilothouse.rehearsal.results import Check
from pilothouse.values.rendering import render
from pilothouse_pod.data.answers import Masker
from pilothouse_pod.data.conversations import conversation_of
from pilothouse_pod.records import corpus
from support.commands import cli
from support.loopback_bucket import LoopbackBucket
from support.small_model import SEEN, harbour_text, write_text

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough
OWN = ("own-pretrain", "--set")


class Started(Exception):
    pass


@pytest.fixture
def copy(monkeypatch, tmp_path):
    """Rehearses until the pods would start. Returns what they would be given, or the JSON of an earlier end."""

    def stop(request, out, _):
        raise Started(render(local_request(request, out)))

    def rehearse(*words):
        try:
            return cli("rehearse", *words, "--out", tmp_path / "out", "--json").json
        except Started as started:
            return started.args[0]

    def remembered(*arguments):
        rehearse.findings = arguments[-1]
        return small_copy(*arguments)

    small_copy = procedure._small_copy
    monkeypatch.setattr(procedure, "_small_copy", remembered)
    monkeypatch.setattr(procedure, "run_locally", stop)
    monkeypatch.setattr(procedure, "_with_transformers", lambda name, *_: Check(name, True, ""))
    monkeypatch.setattr(library, "require", lambda **_: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return rehearse


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    (tmp_path / "bucket/web").mkdir(parents=True)
    with LoopbackBucket(tmp_path / "bucket") as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


def records_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def failure(found):
    assert not found["passed"] and not found["checks"][-1]["passed"]
    return found["checks"][-1]["name"], found["checks"][-1]["detail"]


@pytest.mark.parametrize(
    ("recipe", "kind", "vocabulary"),
    [
        ("llama31-405b-fp8mx", "llama", 128256),
        ("deepseek-v3-fp8mx", "deepseek_v3", 129280),
        pytest.param("qwen3-235b-a22b-fp8mx", "qwen3_moe", 151936, marks=thorough),
        pytest.param("gpt-oss-120b-fp8mx", "gpt_oss", 201088, marks=thorough),
        pytest.param("kimi-k2-fp8mx --platform a4x-max", "deepseek_v3", 163840, marks=thorough),
        pytest.param("llama3-70b-lora", "llama", 128256, marks=thorough),
    ],
)
def test_a_recipe_of_any_size_becomes_a_run_for_a_laptop_with_no_network(copy, recipe, kind, vocabulary):
    run = copy(*recipe.split()).run
    assert (json.loads(run.model.config)["model_type"], run.model.vocab) == (kind, vocabulary)
    assert run.model.total_params < 30e6 and bool(run.model.experts) == (kind != "llama")
    assert list(bridge.obstacles(run, Machine(memory_bytes=4 * 10**9))) == []
    assert any("tokenizer" in line for line in copy.findings.warnings)


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if "3.1" in name else thorough) for name in REAL])
def test_a_config_keeps_all_but_its_sizes(copy, tmp_path, name):
    real = REAL[name] | {"rope_theta": 123456.0}
    run = copy(*OWN, "training.data.tokenizer=/shared/tokenizer", "--model", written(tmp_path / "model", real)).run
    small = json.loads(run.model.config)
    sizes = ("size", "layers", "heads", "experts", "experts_per_tok", "lora_rank", "dense_replace")
    changed = [key for key in real if small[key] != for_transformers(real)[key]]
    assert "vocab_size" not in changed and all(key.endswith(sizes) for key in changed)
    assert run.model.head_dim == (
        0 if "kv_lora_rank" in real else real.get("head_dim") or real["hidden_size"] // real["num_attention_heads"]
    )
    assert run.model.total_params < 30e6 and (name != "Llama-3.1-8B" or small["rope_scaling"] == LLAMA3)


def test_the_copy_keeps_the_settings_and_has_no_way_to_the_real_runs_things(copy, tmp_path, monkeypatch):
    monkeypatch.setenv("PILOTHOUSE_SITE", str(tmp_path / "site.yaml"))
    (tmp_path / "site.yaml").write_text("artifacts: {bucket: real-logs}\nnotify: {webhookSecret: real-chat}\n")
    (tmp_path / "mine.yaml").write_text(
        """
training: {seed: 7, schedule: wsd, weightDecay: 0.2, wandb: {project: real-project}, checkpoint: {loadFrom: /shared/a}}
workload:
  wandbKey: real-key
  envs: [{name: HF_HOME, value: /shared/real-cache}]
  arguments: [optimizer.clip_grad=0.5, model.rotary_base=9999, logger.tensorboard_dir=/shared/real-board,
    model.apply_rope_fusion=true, train.train_iters=5000]
"""
    )
    rendered = copy("own-pretrain", "-f", tmp_path / "mine.yaml", "--set", "training.tokens=null")
    run = rendered.run
    assert (run.seed, run.schedule, run.weight_decay, run.steps) == (7, "wsd", 0.2, 8)
    assert run.arguments == ("optimizer.clip_grad=0.5", "model.rotary_base=9999")
    given = json.dumps([rendered.jobsets, rendered.source("configmap-run.yaml"), rendered.of_kind("Secret")])
    assert "real-" not in given and "/shared" not in given
    assert {"name": "PILOTHOUSE_WEBHOOK_URL", "value": ""} in rendered.pod["spec"]["containers"][0]["env"]
    untried = " ".join(copy.findings.not_tried)
    assert all(each in untried for each in ("tensorboard_dir", "apply_rope_fusion", "HF_HOME", "/shared/a"))


def test_local_text_is_sampled_with_its_weights_and_a_claims_is_made_up(copy, tmp_path):
    (tmp_path / "web").mkdir()
    for part in range(12):
        lines = "".join(json.dumps({"body": f"part {part}, line {n}"}) + "\n" for n in range(500))
        (tmp_path / f"web/{part:02}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    run = copy(*OWN, f"training.data.textField=body,training.data.raw={{3,{tmp_path}/web,1,/shared/code}}").run
    assert run.data.raw[::2] == ("3", "1") and run.data.text_field == "body"
    assert [each["body"] for each in records_in(run.data.raw[1])] == [
        f"part {part}, line {n}" for part in (0, 3, 6, 9) for n in range(100)
    ]
    assert records_in(run.data.raw[3])[0]["body"]
    warnings = " ".join(copy.findings.warnings)
    assert "/shared/code" in warnings and "on no mount" in warnings


@pytest.mark.parametrize(
    "source", ["/text/*/a*.gz", *(pytest.param(each, marks=thorough) for each in ("/text/web", "/text/web/a.jsonl.gz"))]
)
def test_the_start_of_a_file_is_read_from_a_mounted_bucket(copy, bucket, tmp_path, monkeypatch, source):
    monkeypatch.setattr(bucket_heads, "HEAD_BYTES", 2**15)
    packed = gzip.compress(write_text(tmp_path / "all.jsonl", range(40_000)).read_bytes())
    (tmp_path / "bucket/web/a.jsonl.gz").write_bytes(packed)
    assert len(packed) > 2**16
    run = copy(*OWN, f"training.data.raw={{{source}}},volumes.mounts={{gs://runs:/text:ro}}").run
    assert [each["text"] for each in records_in(run.data.raw[0])] == harbour_text(range(100))


@thorough
def test_a_bucket_that_refuses_us_is_stood_in_for_and_an_empty_path_fails(copy, bucket, tmp_path):
    words = (*OWN, "training.data.raw={/text/wbe},volumes.mounts={gs://runs:/text:ro}")
    name, detail = failure(copy(*words))
    assert name == "sample" and "gs://runs/wbe" in detail
    (tmp_path / "out").rename(tmp_path / "first")
    bucket.faults["list"] = [403]
    assert records_in(copy(*words).run.data.raw[0]) and "403" in " ".join(copy.findings.warnings)


@thorough
def test_a_bad_record_fails_with_its_own_file_and_line(copy, bucket, tmp_path):
    (tmp_path / "bucket/web/a.jsonl").write_text('{"text": "Fine."}\n{"txt": "Not."}\n')
    name, detail = failure(copy(*OWN, "training.data.raw={/text},volumes.mounts={gs://runs/web:/text}"))
    assert name == "sample" and "gs://runs/web/a.jsonl, line 2" in detail
    assert not json.loads((tmp_path / "out/rehearsal.json").read_text())["passed"]


@pytest.mark.parametrize("documents", [9, pytest.param(10, marks=thorough)])
def test_a_sample_too_small_to_hold_any_out_is_not_validated_on(copy, tmp_path, documents):
    run = copy(*OWN, f"training.data.raw={{{write_text(tmp_path / 'few.jsonl', range(documents))}}}").run
    assert bool(run.validation.interval) == (documents == 10)


def test_each_validation_set_is_sampled(copy, tmp_path):
    (tmp_path / "talks.jsonl").write_text(SEEN)
    text, sets = write_text(tmp_path / "text.jsonl"), "training.validation.sets"
    run = copy(*OWN, f"training.data.raw={{{text}}},{sets}.a={{{text}}},{sets}.b={{{tmp_path}/talks.jsonl}}").run
    firsts = [json.loads(Path(word[2:]).read_text().splitlines()[0]) for word in run.validation.sets]
    assert firsts == [{"text": harbour_text([0])[0]}, json.loads(SEEN.splitlines()[0])]


def test_a_path_that_is_nowhere_fails(copy, tmp_path):
    assert failure(copy(*OWN, f"training.data.raw={{{tmp_path}/typo.jsonl}}"))[0] == "sample"


@pytest.mark.parametrize("highest", [128255, pytest.param(128256, marks=thorough)])
def test_tokenised_data_is_cut_to_its_first_documents_and_must_fit_the_vocabulary(copy, tmp_path, highest):
    tokens = highest - numpy.arange(5000, dtype="<i4")
    (tmp_path / "c4.bin").write_bytes(tokens.tobytes())
    (tmp_path / "c4.idx").write_bytes(corpus.index_of(array.array("i", [5] * 1000), 4))
    found = copy(*OWN, f"training.finetune.folder=null,training.data.raw=null,training.data.paths={{{tmp_path}/c4}}")
    if highest == 128256:
        assert "128256" in failure(found)[1]
    else:
        (prefix,) = found.run.data.paths
        assert corpus.read_corpus(prefix) == corpus.Corpus(400, 2000)
        assert Path(f"{prefix}.bin").read_bytes() == tokens[:2000].tobytes()


@pytest.mark.parametrize(
    ("repeats", "length", "made_up_too"), [(25, 1024, False), pytest.param(500, 256, True, marks=thorough)]
)
def test_a_fine_tune_keeps_its_tokenizer_and_gets_room_for_its_examples(copy, tmp_path, repeats, length, made_up_too):
    (tmp_path / "tokenizer").mkdir()
    made_up.write_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/chat_template.jinja").write_text("mine")
    talks = [json.loads(line) for line in SEEN.splitlines()]
    for talk in talks:
        talk["messages"][-1]["content"] *= repeats
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps(talk) + "\n" for talk in talks))
    values = f"training.data.chat={{{tmp_path}/chat.jsonl}},training.data.tokenizer={tmp_path}/tokenizer"
    run = copy("own-finetune", "--set", values).run
    assert Path(run.data.tokenizer, "chat_template.jinja").read_text() == "mine"
    sampled = records_in(run.data.chat[0])
    assert (sampled[: len(talks)], len(sampled) > len(talks), run.sequence_length) == (talks, made_up_too, length)
    assert run.task == "lora" and run.finetune.source == str(tmp_path / "out/inputs/weights")


@pytest.mark.parametrize(
    ("words", "named"), [(("--gpus", "130"), "130"), (("--gpus", "4", "-tp", "1", "-pp", "1"), "memory")]
)
def test_values_that_deploy_refuses_fail_the_first_check(tmp_path, words, named):
    assert cli("deploy", "llama3-70b-bf16", *words, "--dry-run").code == 2
    result = cli("rehearse", "llama3-70b-bf16", *words, "--out", tmp_path / "out", "--json", "--wait", "--prepare")
    assert result.code == 1 and failure(result.json)[0] == "values" and named in failure(result.json)[1]
    assert not (tmp_path / "out").exists()


@thorough
@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_the_standin_tokenizer_takes_tools_and_reasoning(tmp_path, key):
    from transformers import AutoTokenizer

    made_up.write_tokenizer(tmp_path)
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
    messages = [
        {"role": "user", "content": "When is high water? ☂"},
        {"role": "assistant", "content": "", key: "Look it up.", "tool_calls": [call]},
        {"role": "tool", "content": "14:05"},
        {"role": "assistant", "content": "At five past two."},
    ]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": {}}}]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    masker = Masker(tokenizer)
    ((tokens, spans),) = masker.encode(masker.mark(conversation_of({"messages": messages, "tools": tools})))
    first, second = (tokenizer.decode(tokens[start:end]) for start, end in spans)
    assert "Look it up." in first and "Oban" in first and second == "At five past two.<|im_end|>"


def test_the_api_returns_a_failed_check_and_does_not_raise():
    found = api.rehearse("llama3-70b-bf16", {"workload.gpus": 130})
    assert (found.passed, found.checks[0].name, found.folder, found.json["passed"]) == (False, "values", None, False)


def test_a_dry_run_says_what_would_not_be_tried(tmp_path):
    result = cli("rehearse", "llama31-405b-fp8mx", "--dry-run", "--out", tmp_path / "out")
    assert result.code == 0 and "fp8_mx" in result.out and "256 GPUs" in result.out and not (tmp_path / "out").exists()


def test_other_engines_other_families_and_a_used_folder_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "require", lambda **_: None)
    olmoe = written(tmp_path / "olmoe", UNSIZED)
    cases = {"bridge engine": ("smoke",), "olmoe": ("--model", olmoe, "-tp", "1"), "not empty": ("llama3-8b-bf16",)}
    for named, words in cases.items():
        result = cli("rehearse", *words, "--out", tmp_path)
        assert result.code == 2 and named in result.err
