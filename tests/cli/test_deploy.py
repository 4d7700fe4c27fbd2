import base64
import json
import os
import subprocess

import pytest

from support import ROOT
from support.commands import cli, free_port

JOBSET = ("jobset.x-k8s.io/v1alpha2", "JobSet")


@pytest.fixture
def deploy(apiserver, namespace):
    return lambda *argv: cli("deploy", *argv, "-n", namespace, "--kubeconfig", apiserver.kubeconfig)


def contents(apiserver, namespace):
    kinds = [JOBSET, ("v1", "ConfigMap"), ("v1", "Secret"), ("resource.nvidia.com/v1beta1", "ComputeDomain")]
    return {
        item["metadata"]["name"]: item["metadata"]["uid"]
        for kind in kinds
        for item in apiserver.items(*kind, namespace)
    }


def make(*variables):
    # The environment is in use, so make must not reinstall it.
    command = ["make", "--no-print-directory", "--assume-old=.venv/.base", "deploy", *variables]
    # Nor may it inherit the variables of the make that runs the tests, such as ARGS.
    env = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "ARGS")}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.usefixtures("whole_chart")
def test_a_release_stays_clear_of_the_api_servers_size_limits(apiserver, namespace, deploy):
    largest = ("programme", "--set", "training.evaluation.tasks={hellaswag}")
    assert deploy(*largest, "--queue", "q", "--bucket", "logs", "--skip-checks").code == 0
    objects = [*apiserver.items(*JOBSET, namespace), *apiserver.items("v1", "ConfigMap", namespace)]
    assert max(len(json.dumps(item)) for item in objects) < 240 * 1024  # an annotation holds 256 KiB
    (release,) = apiserver.items("v1", "Secret", namespace)
    assert len(base64.b64decode(release["data"]["release"])) < 690 * 1024  # a Secret holds 1 MiB


def test_make_deploy_installs_the_headline_run(apiserver, namespace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(apiserver.kubeconfig))
    result = make("RECIPE=llama31-405b-fp8mx", "QUEUE=a4x", "BUCKET=logs", f"NAMESPACE={namespace}")
    assert result.returncode == 0, result.stderr
    assert "pilothouse report gs://logs/llama31-405b-fp8mx" in result.stdout
    (jobset,) = apiserver.items(*JOBSET, namespace)
    assert jobset["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "a4x"
    assert jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["completions"] == 64
    assert f".{namespace}.svc" in json.dumps(jobset)


def test_a_dry_run_needs_no_cluster_and_keeps_text_as_text():
    result = make("RECIPE=llama31-405b-fp8mx", "QUEUE=a4x", "BUCKET=gs://logs/it's `id` here", "DRY_RUN=1")
    assert result.returncode == 0, result.stderr
    assert "gs://logs/it's `id` here/llama31-405b-fp8mx" in result.stdout
    assert "Nothing was installed" in result.stderr


def test_a_name_in_use_is_refused_and_the_first_run_untouched(deploy, apiserver, namespace):
    assert deploy("smoke", "--json").json["installed"]
    before = contents(apiserver, namespace)
    result = deploy("smoke", "--gpus", "16")
    assert result.code == 2
    assert "the name smoke is in use" in result.err
    assert contents(apiserver, namespace) == before


@pytest.mark.parametrize("flags", [(), ("--skip-checks",)])
@pytest.mark.usefixtures("whole_chart")
def test_a_failed_install_leaves_nothing_behind(deploy, apiserver, namespace, flags):
    result = deploy("smoke", "--set", "tolerations[0].tolerationSeconds=soon", *flags)
    if result.code == 0:
        pytest.skip("needs the real CRDs in PILOTHOUSE_TEST_DATA")
    assert (result.code, contents(apiserver, namespace)) == (1, {})
    assert deploy("smoke").code == 0


def test_what_can_never_work_stops_it_unless_the_checks_are_skipped(deploy, apiserver, namespace):
    result = deploy("smoke", "--hf-token-secret", "absent")
    assert (result.code, contents(apiserver, namespace)) == (1, {})
    assert "absent" in result.err
    assert deploy("smoke", "--hf-token-secret", "absent", "--skip-checks").code == 0


def test_an_invalid_plan_stops_it_and_force_overrides_only_memory(deploy, apiserver, namespace):
    too_big = ("--gpus", "8", "-tp", "4", "-pp", "2")
    result = deploy(*too_big)
    assert (result.code, contents(apiserver, namespace)) == (2, {})
    assert "does not fit in memory" in result.err
    assert deploy("-ol", "2", "--force").code == 2
    assert deploy(*too_big, "--force").code == 0


@pytest.mark.parametrize("server", [False, True], ids=["no kubeconfig", "nothing listens"])
def test_without_a_cluster_it_says_so_in_one_line(apiserver, server):
    where = ["--kubeconfig", apiserver.kubeconfig_for("admin", f"https://127.0.0.1:{free_port()}")] if server else []
    result = cli("deploy", "--queue", "a4x", "--bucket", "logs", *where)
    assert (result.code, len(result.err.splitlines())) == (1, 1)
    assert "cluster" in result.err


@pytest.mark.usefixtures("whole_chart")
def test_an_upgrade_cannot_change_a_run_under_its_pods(deploy, apiserver, namespace):
    assert deploy("smoke").code == 0
    command = ["helm", "upgrade", "smoke", ROOT / "charts/llama-pretrain", "--reuse-values", "--set=training.steps=3"]
    result = subprocess.run([*command, "-n", namespace, "--kubeconfig", apiserver.kubeconfig], capture_output=True)
    assert b"[needs-replace]" in result.stderr


def test_it_does_not_start_beside_the_pods_of_a_deleted_release(deploy, apiserver, namespace):
    metadata = {"name": "old", "labels": {"jobset.sigs.k8s.io/jobset-name": "smoke"}}
    spec = {"containers": [{"name": "workload", "image": "nemo"}]}
    apiserver.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace)
    result = deploy("smoke")
    assert (result.code, contents(apiserver, namespace)) == (1, {})
    assert "still stopping" in result.err
