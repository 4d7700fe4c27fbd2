"""What the artifact folder keeps of a run's values, `rerun`, and the Python API on such folders."""

import shutil
import typing

import pytest
import yaml

from pilothouse import api
from pilothouse_pod.spec.recipe import pinned, without_secrets, yaml_lines
from support import ROOT
from support.commands import chart, cli
from support.launchers import run_script
from support.loopback_bucket import LoopbackBucket

pytestmark = pytest.mark.slow
DIGEST = "@sha256:" + "a" * 64
VALUES = {
    "workload.hfToken": "hf_abcdefgh12345678",
    "workload.envs": [{"name": "MY_PASSWORD", "value": "hunter2hunter2"}, {"name": "WORD", "value": "1.10"}],
    "workload.arguments": ["off", "é: #"],
}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    script = 'echo "got $WORD $1 $2 ${EXTRA:-}"; step 1; step 2; step 3'
    return run_script(script, tmp_path_factory.mktemp("runs") / "first", VALUES, pods=1).out


def test_the_folder_keeps_the_values_and_the_launcher_without_secrets(first):
    kept = (first / "values.yaml").read_text()
    assert "# Left out as secret: workload.hfToken, MY_PASSWORD\n" in kept
    assert (first / "launcher.sh").read_text().endswith("step 3")
    everything = b"".join(path.read_bytes() for path in first.rglob("*") if path.is_file())
    assert b"hunter2" not in everything and b"hf_abcdefgh" not in everything
    assert cli("run", first / "values.yaml", "--dry-run").code == 0


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("export DB_PASSWORD='{}'", "p@ssW0rd! $xyz"),
        ("export AWS_SECRET_ACCESS_KEY={}", "/JalrXUtnFEMIK7MDENG"),
        ('export WANDB_API_KEY="${{WANDB_API_KEY:-{}}}"', "abcdefabcdef"),
        ('login --password "{}"', "Tr0ub4dor#3x"),
        ('curl -H "Authorization: Bearer {}" x', "sk-1234567"),
        ('{{"api_key": "{}"}}', "lowercaseonly"),
        ("prep.py --json-key content --input /data/content", None),
        ('export HF_TOKEN="$(cat /secrets/token)" SSH_KEY=/keys/id_rsa', None),
        ("token = tokenizer.eos_token; api_key=load_key2()", None),
    ],
)
def test_a_launchers_secrets_are_masked_and_nothing_else(line, secret):
    kept = without_secrets({"workload_launcher": line.format(secret) if secret else line})[0]["workload_launcher"]
    assert kept == (line.format("[redacted]") if secret else line)


def test_rerun_starts_the_same_run_beside_the_first_and_the_api_compares_them(first, tmp_path, monkeypatch):
    (site := tmp_path / "site.yaml").write_text("workload: {envs: [{name: EXTRA, value: newer}]}")
    monkeypatch.setenv("PILOTHOUSE_SITE", str(site))
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    result = cli("rerun", first, "--set", "workload.gpus=1")
    assert result.code == 0 and "got 1.10 off é: #" in result.out + result.err and "MY_PASSWORD" in result.err
    assert "newer" not in result.out + result.err
    (second,) = set(first.parent.iterdir()) - {first}
    assert f"The artifacts are in {second}." in result.err
    assert before == {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    assert "holds a run already" in cli("rerun", first, "--out", second).err

    report, both = api.report(first), api.compare([first, str(second)])
    assert (report.status, report.last_step, report.loss) == ("succeeded", 3, {1: 2.0, 2: 2.0, 3: 2.0})
    assert report.json.keys() == cli("report", first, "--json").json.keys()
    assert both.runs[0] == report and ["2", "1"] in both.differences.values()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no values"),
        ("a: [", "not valid YAML"),
        ("value: 1.10", "1.10"),
        ("owner: '[redacted]'", "in place of"),
    ],
)
def test_edited_values_that_cannot_be_run_say_why(first, tmp_path, text, message):
    (shutil.copytree(first, tmp_path / "run") / "values.yaml").write_text(text)
    result = cli("rerun", tmp_path / "run")
    assert (result.code, message in result.err) == (2, True), result.err


def test_rerun_names_a_variable_that_a_new_list_drops(first):
    result = cli("rerun", first / "values.yaml", "--dry-run", "--set=workload.envs[0].name=A,workload.envs[0].value=b")
    assert "which had workload.envs[WORD]; to add to it, set workload.envs[1]" in result.err


def test_a_folder_of_an_earlier_release_says_that_it_keeps_no_values():
    assert "keeps no values.yaml" in cli("rerun", ROOT / "tests/report/format_1").err


def test_the_kept_values_give_the_same_run(tmp_path):
    rendered = chart("training.mode=train,training.learningRate=3e-5,artifacts.bucket=logs", recipe="own-finetune")
    given = yaml.safe_load(rendered.source("configmap-values.yaml"))["data"]["values.json"]
    (file := tmp_path / "own-finetune.yaml").write_text("\n".join(yaml_lines(yaml.safe_load(given))))
    assert chart(recipe=str(file)).run == rendered.run


@pytest.mark.parametrize(
    ("image", "image_id", "expected"),
    [("r/n:1", f"r/n{DIGEST}", f"r/n:1{DIGEST}"), ("r/n:1", DIGEST[1:], "r/n:1"), (f"n{DIGEST}", DIGEST, f"n{DIGEST}")],
)
def test_only_a_digest_that_can_be_pulled_is_pinned(image, image_id, expected):
    assert pinned(image, image_id) == expected


def test_the_api_plans_as_the_command_does(capsys):
    plan = api.plan("llama3-70b-fp8mx", {"workload.gpus": 128, "training": {"steps": 9}}, tokens="1T", price=2)
    words = ("llama3-70b-fp8mx", "--set=workload.gpus=128,training.steps=9", "--tokens=1T", "--price=2", "--json")
    assert plan.json == cli("plan", *words).json and (plan.valid, plan.nodes) == (True, 32) and plan.cost_usd > 0
    for values, message in (({"training.stepz": 1}, "did you mean"), ({"owner": object()}, "JSON cannot hold")):
        with pytest.raises(api.InputError, match=message):
            api.plan(values=values)
    for wrong in (lambda: api.plan({"a": 1}), lambda: api.plan(suggestions=-1), lambda: api.compare([plan, plan])):
        with pytest.raises(api.InputError):
            wrong()
    assert capsys.readouterr() == ("", "")


def test_the_api_deploys_and_each_reader_takes_the_releases_name(apiserver, namespace, first, monkeypatch, tmp_path):
    where = {"namespace": namespace, "kubeconfig": apiserver.kubeconfig}
    values = {"artifacts.bucket": "runs", "owner": "Ann Lee", "labels": {"team": "a"}}
    assert api.deploy("smoke", values, name="x", checks=False, **where).artifacts == "gs://runs/x"
    api.deploy("smoke", name="y", checks=False, **where)
    status = api.status("x", **where)
    assert (status.finished, status.step, status.json["owner"]) == (False, None, "Ann Lee")

    flags = ("-n", namespace, "--kubeconfig", apiserver.kubeconfig)
    assert "OWNER" in (listed := cli("list", *flags).out) and "Ann Lee" in listed
    for words, names in ((("--owner", "ann lee"), ["x"]), (("-l", "team=a"), ["x"]), (("--owner", ""), ["y"])):
        assert [run["name"] for run in cli("list", "--json", *words, *flags).json] == names
    assert "has no artifact folder" in cli("report", "y", *flags).err
    assert "z is no file or folder here" in cli("report", "z", *flags).err

    with LoopbackBucket(shutil.copytree(first, tmp_path / "x").parent) as bucket:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url)
        assert api.report("x", **where).last_step == 3
        for words in (("report", "x"), ("compare", "x", first), ("artifacts", "x")):
            result = cli(*words, *flags)
            assert (result.code, "succeeded" in result.out.lower()) == (0, True), result.err


def test_the_page_names_all_that_is_public_and_all_is_typed():
    page = (ROOT / "docs/reference/api.md").read_text()
    for name in api.__all__:
        public = getattr(api, name)
        assert f"`{name}" in page
        assert all(f"`{field}`" in page for field in getattr(public, "__dataclass_fields__", ())), name
        assert isinstance(public, type) or "return" in typing.get_type_hints(public)
    assert (ROOT / "launcher/pilothouse/py.typed").exists()
