"""Recipes, flags and values files, as people type and save them."""

import codecs
import contextlib
import re
import subprocess
import sys

import pytest
import typer.rich_utils
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.values import flags
from pilothouse.values.inputs import changed_by_helm
from pilothouse.values.recipes import all_recipes, request_for
from pilothouse.values.rendering import Rendered, render, render_all
from pilothouse.yaml_files import parse_yaml, plain_scalars
from support.commands import chart, cli, manifests

VALUES = "# größe\ntraining:\n  model: llama3_70b\n  steps: 7\n"


def rendered(*argv):
    result = cli("render", *argv)
    assert result.code == 0, result.err
    return Rendered(result.out)


def error(*argv):
    result = cli(*argv)
    assert (result.code, result.out) == (2, "")
    return result.err


@pytest.mark.parametrize(
    "content",
    [
        VALUES.encode(),
        VALUES.encode("utf-8-sig"),
        VALUES.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + VALUES.encode("utf-16-be"),
        VALUES.encode("utf-16-le"),
        VALUES.replace("\n", "\r").encode(),
        VALUES.replace(": 7", ':\t"7"  ').encode(),
        b'{"training": {"model": "llama3_70b", "steps": 7}}',
    ],
)
def test_a_values_file_reads_the_same_however_it_was_saved(tmp_path, content):
    path = tmp_path / "My Run, v2.yaml"
    path.write_bytes(content)
    run = rendered(path).run
    assert (run.name, run.model.name, run.steps) == ("my-run-v2", "llama3_70b", 7)


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 9)}]\n" for old, new in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"training:\n\tsteps: 7\n", "line 2, is indented with a tab"),
        (VALUES.encode("cp1252"), "line 1, is not UTF-8"),
        ("training:\n  model:\xa0x\n  steps: 7\n".encode(), "line 2, has a non-breaking space"),
        (b"a\0b", "is binary"),
        (b"training: {steps: 7", "is not valid YAML"),
        (b"training:\n  steps: 0100\n", "line 2: YAML would not keep 0100"),
        (b"workload:\n  envs:\n    - name: A\n      value: 1.10\n", "would not keep 1.10"),
        (b"workload:\n  envs:\n    - {name: A, value: off}\n", "would not keep off"),
        (b"workload:\n  envs: [{value: 1234e56, name: SHA}]\n", "line 2: YAML would not keep 1234e56"),
        (b"a: &a 1e3\nworkload: {arguments: [--steps, *a]}\n", "would not keep 1e3"),
        (f"a: &a {'x' * 500_000}\nb: [{'*a,' * 20_000}]".encode(), "characters, aliases expanded"),
        (b"- a\n", "a values file is a map"),
        (b"queue: a\n---\nqueue: b\n", "single document"),
        (b"training: {steps: 1}\ntraining: {mode: train}\n", "line 2, repeats the key 'training'"),
        (b"a: &a [*a]", "inside its own anchor"),
        (b"a: " + b"[" * 33 + b"]" * 33, "deeper than the limit of 32"),
        (b"a: " + b"[" * 100_000, "nest"),
        (BOMB.encode(), "passes the limit of 100,000 items"),
        (b"#" * (2**20 + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_values_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "values.yaml").write_bytes(content)
    assert message in error("render", "-f", tmp_path / "values.yaml")


@given(
    st.lists(st.sampled_from([*"a1:-[]{},&*!|>'\"#?\n\t %", "2024-13-45", "!!int", "!!set", "<<", "é"]), max_size=20)
)
def test_any_text_parses_as_yaml_does_or_gives_an_input_error(pieces):
    text = "".join(pieces)
    with contextlib.suppress(InputError):
        assert parse_yaml(text, "file") == yaml.load(text, yaml.CSafeLoader)
        assert all(word in " ".join(text.split()) for _, value, _ in plain_scalars(text) for word in value.split())


WORDS = """1e3 1e-4 1e-7 1.5e-9 1E-7 12e34567 1.10 1.0 1. .5 0.5 -0.25 0 -0 +1 007 089 0x1F 0o17 0b11 1_000 _1 1:30
1.2.3 0xZZ
2097152 0.000001 0.0000001 3.14159265358979323846 y N on Off yEs True true FALSE 2026-01-02 8d3e5f7 0xZZ""".split()  # noqa: SIM905


def test_we_refuse_exactly_the_words_that_helm_would_change():
    run = render(Request(name="x", documents=(f"workload: {{arguments: [{', '.join(WORDS)}]}}",))).run
    changed = [word for word, arrived in zip(WORDS, run.arguments, strict=True) if word != arrived]
    assert list(filter(changed_by_helm, WORDS)) == changed


@pytest.mark.parametrize("values", ["arguments: [1234e56]", "envs: [{name: A, value: 12345678901234567890}]"])
def test_helm_alone_refuses_a_number_that_has_lost_digits(values):
    with pytest.raises(InputError, match="quote it"):
        render(Request(name="x", documents=(f"workload: {{{values}}}",)))


def test_quoted_and_tagged_words_and_a_scripts_lines_are_kept(tmp_path):
    text = "workload: {arguments: ['1e3', !!str 1.10]}\nworkload_launcher: |\n  value: off\n  mode: 0755\n"
    (tmp_path / "values.yaml").write_text(text)
    assert rendered("-f", tmp_path / "values.yaml").run.arguments == ("1e3", "1.10")


def test_characters_that_yaml_dislikes_arrive_as_they_are():
    text = "a\x7f\x85\x9f\u2028\ufeff\uffff\U0001f680\\b"
    values = {"workload.arguments": [text], "workload.envs": [{"name": "A", "value": text}]}
    result = chart(values=values | {"workload_launcher": f"echo {text}\n"})
    assert result.run.arguments == (text,)
    assert {"name": "A", "value": text} in result.pod["spec"]["containers"][0]["env"]
    assert text in yaml.safe_load(result.source("configmap-launcher.yaml"))["data"]["launch-workload.sh"]


def test_a_manifest_is_utf_8_in_any_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    argv = [sys.executable, "-m", "pilothouse", "render", "--set=workload.envs[0].name=A,workload.envs[0].value=é"]
    assert "é".encode() in subprocess.run(argv, capture_output=True, check=True).stdout


def test_a_full_disk_under_the_output_is_one_line():
    with open("/dev/full", "w") as full:
        result = subprocess.run([sys.executable, "-m", "pilothouse", "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"error: cannot write the output: No space left on device\n")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("render llama31-405b-fp8m", "did you mean llama31-405b-fp8mx"),
        ("render lama3-70b-bf16", "did you mean llama3-70b-bf16"),
        ("render kimi-k2-fp8mx", "use --platform a4x-max"),
        ("render missing.yaml", "cannot read missing.yaml"),
        ("render --platform tpu", "use one of"),
        ("render -n Team_A", "not a DNS label"),
        ("render --set novalue", "has no value"),
        ("render --set-file workload_launcher", "write KEY=PATH"),
        ("render -f lora", "write --finetuning lora"),
        ("render -tp 2 --set training.parallelism.tp=4", "keep one"),
        ("render -tp two", "training.parallelism.tp takes a whole number"),
        ("render -cg maybe", "write true or false"),
        ("render -c bf16 --fp8_recipe cs", "needs --compute_dtype fp8"),
        ("render -c fp8", "training.precision=fp8_mx"),
        ("render -t 30", "write 30m or 30s"),
        ("render --bucket one -l gs://two", "keep one"),
        ("report /dev/zero", "is a device"),
        ("render /dev/null", "holds no values"),
        ("render --set-file workload_launcher=/dev/null", "is empty"),
        ("deploy smoke --platform local --dry-run", "use `pilothouse run`"),
        ("render -wd", "needs a project"),
        ("render -sharp", "SHARP does not exist on GKE"),
        ("run llama31-405b-fp8mx", "too many for one machine"),
    ],
)
def test_bad_arguments_are_refused_with_a_way_out(argv, message):
    assert message in error(*argv.split())


def test_helms_options_keep_helms_meaning(tmp_path):
    (tmp_path / "a.yaml").write_text("training: {steps: 1}\nworkload: {envs: [{name: A, value: a}]}")
    (tmp_path / "b.yaml").write_text("training: {steps: 2}")
    (tmp_path / "my launcher.sh").write_text("echo mine\n")
    result = rendered(
        *("-f", tmp_path / "a.yaml", "-f", tmp_path / "b.yaml"),
        *("--set", r"workload.envs[0].value=x\,y,queue=q", "--set-string", "workload.arguments[0]=a.b=007"),
        *("--set-file", f"workload_launcher={tmp_path}/my launcher.sh"),
    )
    assert (result.run.steps, result.run.queue, result.run.arguments) == (2, "q", ("a.b=007",))
    assert {"name": "A", "value": "x,y"} in result.pod["spec"]["containers"][0]["env"]
    assert "echo mine" in result.source("configmap-launcher.yaml")


@pytest.mark.parametrize(
    ("words", "sets"),
    [
        ("-tp 2 -gb 512 -c fp8 --fp8_recipe mxfp8", "training.parallelism.tp=2 training.globalBatchSize=512"),
        (
            "-pp2 -vp 1 -cp=2 -mb 2",
            "training.parallelism.pp=2 training.parallelism.vp=1 training.parallelism.cp=2 training.microBatchSize=2",
        ),
        (
            "-g gb300 -ng 128 -gn 4 -c bf16 -ms 9",
            "platform=a4x-max workload.gpus=128 training.precision=bf16 training.steps=9",
        ),
        (
            "-cg yes -ubr -rm mlp,core_attn",
            "training.cudaGraphs=true training.userBuffers=true training.recompute.modules={mlp,core_attn}",
        ),
        (
            "-fsdp 1 -cg f -rl 2 -ol 0",
            "training.fsdp=true training.cudaGraphs=false training.recompute.layers=2 training.offloadLayers=0",
        ),
        ("-en -em -tb -d", "training.profile.nsys=true training.profile.memory=true training.tensorboard=true"),
        ("-wd -wdk k -wdp p -wdj j", "workload.wandbKey=k training.wandb.project=p training.wandb.name=j"),
        (
            "-hf t -nh /n -i img:1 -t 00:30:00",
            "workload.hfToken=t workload.nemoHome=/n workload.image=img:1 workload.timeLimit=30m",
        ),
        (
            "-cm pvc:/a,/b -l /a/logs -a q -p pool",
            "volumes.mounts={pvc:/a,/b} artifacts.folder=/a/logs queue=q targetNodepools=pool",
        ),
        ("-l gs://logs/x --finetuning lora", "artifacts.bucket=logs/x training.task=lora"),
    ],
)
def test_nemos_flags_set_values(words, sets):
    typed, expected = rendered("llama3-70b-fp8mx", *words.split()), chart(*sets.split(), recipe="llama3-70b-fp8mx")
    assert manifests(typed) == manifests(expected)


def test_every_flag_of_nemos_page_is_accepted(upstream):
    page = upstream("background/nemo-performance-options.txt").read_text()
    documented = {name for line in re.findall(r"(?m)^  - (-\S+):", page) for name in line.split("/")}
    ours = {name for flag in flags.NEMO_FLAGS for name in flag.names.split()}
    assert len(documented) > 50
    assert documented - ours == {"-f", "-d", "--dryrun", "-g", "--gpu"}  # Helm's, and those of options.py


def test_only_deploy_lists_nemos_flags_but_report_accepts_them_and_says_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(typer.rich_utils, "MAX_WIDTH", 200)  # so that no flag is cut short
    deploy, report, overview = (cli(*command, "--help").out for command in (["deploy"], ["report"], []))
    names = [flag.name for flag in flags.NEMO_FLAGS]
    assert [name for name in names if name in deploy] == names
    assert [name for name in names if name in report] == []
    assert "pilothouse deploy --help" in report
    assert "pilothouse deploy --help" in overview

    log = tmp_path / "train.log"
    step = " [2026-01-01 00:00:0{0}] iteration {0}/ 9 | elapsed time per iteration (ms): 1000.0 | lm loss: 9.0 |\n"
    log.write_text("".join(map(step.format, range(1, 10))))
    reports = [cli("report", log, "--recipe", "llama3-70b-fp8mx", "-ng", gpus, "--json") for gpus in (64, 128)]
    assert [result.json["settings"]["gpus"] for result in reports] == ["64", "128"]


def test_cluster_settings_come_from_the_environment_unless_given(monkeypatch):
    for name, value in {"QUEUE": "q", "BUCKET": "gs://logs/a", "NAMESPACE": "ns", "HF_TOKEN_SECRET": "hf"}.items():
        monkeypatch.setenv(f"PILOTHOUSE_{name}", value)
    run = rendered("--name", "x", "--set", "queue=other").run
    assert (run.queue, run.artifacts.url, run.namespace, run.secret_env) == (
        "other",
        "gs://logs/a/x",
        "ns",
        ("HF_TOKEN",),
    )


def test_the_users_file_beats_the_environment_unless_it_leaves_the_value_null(monkeypatch, tmp_path):
    monkeypatch.setenv("PILOTHOUSE_QUEUE", "shell")
    monkeypatch.setenv("PILOTHOUSE_BUCKET", "shell")
    (tmp_path / "x.yaml").write_text("queue: null\nartifacts: {bucket: mine}")
    for words in ([tmp_path / "x.yaml"], ["smoke", "--name", "x", "-f", tmp_path / "x.yaml"]):
        run = rendered(*words).run
        assert (run.queue, run.artifacts.url) == ("shell", "gs://mine/x")


def test_command_masks_secrets_and_quotes_for_the_shell():
    arguments = ("--set", "workload.arguments[0]=logger.x=$(id) y", "-hf", "open-sesame")
    data = cli("command", *arguments, "--json").json
    assert (data["argv"][-1], data["env"]["HF_TOKEN"]) == ("logger.x=$(id) y", "[redacted]")
    text = cli("command", *arguments).out
    assert "'logger.x=$(id) y'" in text
    assert "open-sesame" not in text


def test_recipes_shows_gpus_layout_and_published_throughput():
    entries = {entry["name"]: entry for entry in cli("recipes", "deepseek", "--platform", "GB300", "--json").json}
    assert {name: entry["published_tokens_per_s_per_gpu"] for name, entry in entries.items()} == {
        "deepseek-v3-fp8mx": 6304,
        "deepseek-v3-fp8mx-gbs15360": 6422,
    }
    assert re.search(r"llama31-405b-fp8mx +a4x +256 +TP4 PP16 VP8 +1536 +783 ", cli("recipes", "405b-fp8mx").out)


def test_the_list_of_recipes_agrees_with_their_renders():
    entries = cli("recipes", "--json").json
    assert len(entries) == len(all_recipes())
    for entry in [*entries[::9], next(each for each in entries if each["name"] == "programme")]:
        run = render_all(request_for(entry["name"], entry["platform"]))[0].run
        assert (entry["gpus"], entry["global_batch_size"], entry["layout"]["dp"]) == (
            run.gpus,
            run.global_batch_size,
            run.dp,
        )


def test_a_local_run_in_train_mode_is_planned_without_a_bucket():
    assert cli("plan", "smoke", "--platform=local", "--set=training.mode=train").code == 0


def test_rollback_of_a_folder_names_the_value_for_a_local_run():
    result = cli("rollback", "runs/drill", "--step=40")
    assert (result.code, "training.checkpoint.step=40" in result.err) == (2, True)
