"""The site file, the origins of values, a team's marks on the objects, and hints."""

import pytest

from pilothouse.clients.helm import no_such_value
from support.commands import chart, cli, refusal

SITE = """\
price: 4.25
queue: teams
artifacts: {bucket: team-logs}
labels: {team: a}
tolerations: [{key: site, operator: Exists}]
workload:
  envs: [{name: KEPT, value: "1.10"}, {name: BOTH, value: site}, {name: TEAM_TOKEN, value: s3cr3t-s3cr3t}]
volumes:
  mounts: ["gs://shared:/shared", "gs://theirs:/data"]
"""
MINE = {
    "workload.envs": [{"name": "BOTH", "value": "mine"}],
    "volumes.pvcMounts": [{"claimName": "mine", "mountPath": "/data/"}],
    "tolerations": [{"key": "mine", "operator": "Exists"}],
    "labels": {"project": "b"},
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PILOTHOUSE_SITE", str(file := tmp_path / "site.yaml"))
    file.write_text(SITE)
    return file


def test_the_sites_lists_merge_with_the_runs_which_win_by_name_or_path(site):
    rendered = chart("queue=mine", recipe="smoke", values=MINE)
    spec = rendered.pod["spec"]
    (container,), volumes = spec["containers"], {volume["name"]: str(volume) for volume in spec["volumes"]}
    env = {entry["name"]: entry.get("value") for entry in container["env"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert (env["KEPT"], env["BOTH"], rendered.run.queue) == ("1.10", "mine", "mine")
    assert "'shared'" in mounts["/shared"] and "'mine'" in mounts["/data"] and "theirs" not in str(volumes)
    assert {"site", "mine"} <= {toleration["key"] for toleration in spec["tolerations"]}
    assert {"team": "a", "project": "b"}.items() <= rendered.jobset["metadata"]["labels"].items()


def test_command_says_where_each_value_came_from(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PILOTHOUSE_QUEUE", "shell")
    (file := tmp_path / "mine.yaml").write_text("training: {steps: 7, seed: 1}")
    result = cli("command", "llama3-70b-fp8mx", "-f", file, "-tp", 4, "--set", "training.seed=2", "--origins", "--json")
    found = {each["key"]: each["origin"] for each in result.json["origins"]}
    expected = {
        "artifacts.bucket": f"the site file {site}",
        "queue": "$PILOTHOUSE_QUEUE",
        "training.model": "the recipe llama3-70b-fp8mx",
        "training.steps": str(file),
        "training.parallelism.tp": "--tensor_parallel_size",
        "training.seed": "--set",
    }
    assert {key: found[key] for key in expected} == expected and "s3cr3t" not in result.out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("volumes: {mouts: []}", "did you mean volumes.mounts?"),
        ("queue: Not A Name", "sets that"),
        ("site: {}", "site"),
        ("platform: tpu", "tpu"),
        ("workload: {hfTokenSecret: a, hfToken: b}", "sets one of them"),
    ],
)
def test_a_fault_of_the_site_file_names_it(site, text, message):
    site.write_text(text)
    result = cli("render", "smoke")
    assert (result.code, message in result.err, str(site) in result.err) == (2, True, True), result.err


def test_owner_labels_and_annotations_reach_every_object_as_text():
    note = 'a: {{ "b" }}\n---\nkind: X'
    values = {"owner": "ann@example.com", "labels": {"n": 1000000}, "annotations": {"example.com/note": note}}
    rendered = chart("metrics.podMonitoring=true", recipe="own-finetune", values=values | {"artifacts.bucket": "logs"})
    jobs = [job["template"] for jobset in rendered.jobsets for job in jobset["spec"]["replicatedJobs"]]
    for each in (*rendered.objects, *jobs, *(job["spec"]["template"] for job in jobs)):
        labels, annotations = each["metadata"]["labels"], each["metadata"]["annotations"]
        assert (labels["n"], labels["pilothouse/owner"]) == ("1000000", "ann_example.com")
        assert (annotations["example.com/note"], annotations["pilothouse/owner"]) == (note, "ann@example.com")


def test_marks_that_kubernetes_or_a_controller_would_refuse_are_refused():
    message = refusal(values={"labels": {"a b": "c", "kueue.x-k8s.io/queue-name": "q", "d": "e f"}})
    assert all(part in message for part in ('the key "a b"', "a controller sets", "labels.d=e f"))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("training.lerningRate", "training.learningRate"),
        ("training.gpus", "workload.gpus"),
        ("notify.webhook", "notify.webhookSecret"),
        ("evaluator.gpu", "evaluator.gpus"),
        ("training.banana", None),
        ("training.optimizer", None),
        ("workload.name", None),
        ("training.checkpoint.colour", None),
    ],
)
def test_did_you_mean_offers_only_what_is_alike(typed, offered):
    assert no_such_value(typed).endswith(f"did you mean {offered}?" if offered else "lists them")


def test_plan_and_command_say_nothing_of_queues_and_buckets_and_help_shows_plain_switches():
    assert [cli(word).err for word in ("plan", "command")] == ["", ""]
    assert "there is no queue" in cli("deploy", "--dry-run").err
    assert "--wait" in (text := cli("deploy", "--help").out) and "<bool>" not in text
