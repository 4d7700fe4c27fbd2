"""Values files, launchers and README flags from AI-Hypercomputer/gpu-recipes keep working."""

import pytest
import yaml

from pilothouse.values.rendering import Rendered
from support.commands import chart, cli
from support.launchers import run_script

README_FLAGS = [
    "queue=a4x",
    "volumes.gcsMounts[0].bucketName=logs",
    "volumes.gcsMounts[0].mountPath=/job-logs",
    "workload.envs[0].value=/job-logs/run",
    "workload.arguments[0]=trainer.max_steps=100",
]


def test_their_values_files_render_with_their_readme_flags(upstream, apiserver, tmp_path):
    (tmp_path / "launcher.sh").write_text("echo hello\n")
    files = sorted(upstream("incumbent-values").glob("*.yaml"))
    assert files
    for path in files:
        flags = [f"platform={path.name.split('__')[0]}", "training.engine=custom", *README_FLAGS]
        files_flag = f"workload_launcher={tmp_path}/launcher.sh,workload_config={tmp_path}/launcher.sh"
        result = cli("render", "-f", path, "--set-file", files_flag, *(f"--set={flag}" for flag in flags))
        assert result.code == 0, result.err
        rendered, theirs = Rendered(result.out), yaml.safe_load(path.read_text())
        apiserver.validate(rendered)
        assert (rendered.run.gpus, rendered.run.image) == (theirs["workload"]["gpus"], theirs["workload"]["image"])
        assert rendered.pod["spec"].get("hostNetwork", False) == theirs["network"]["hostNetwork"]
        assert rendered.run.topology == theirs["tasSettings"]["topologyRequest"]
        assert rendered.run.artifacts.url == ("gs://logs/run" if theirs["volumes"]["gcsVolumes"] else "")


@pytest.mark.parametrize("key", ["workload.arguments[]", "workload.step_count", "network.pluginVersion", "gcsVolumes"])
def test_a_key_with_no_effect_gets_a_notice_only_when_it_is_set(key):
    assert any(notice.startswith(f"{key} has no effect here") for notice in chart(values={key: "x"}).run.notices)
    assert chart(values={key: None}).run.notices == chart().run.notices


def test_their_launchers_find_their_variables_and_files(tmp_path):
    script = """
    set -eu
    echo "$JOB_TIMESTAMP $JOB_UUID $JOB_ORCHESTRATOR $RANK_0_FQDN $HOSTNAME_PREFIX $DOMAIN_NAME $JOBSET_NAME $NODE_NAME"
    cat "$SCRIPT" /workload/configs/run_script.py
    echo "$0"
    """
    values = {
        "workload.configFile": "setup.py",
        "workload.configPath": "/workload/configs/",
        "workload.envs": [
            {"name": "SCRIPT", "value": "/workload/configs/setup.py"},
            {"name": "HF_TOKEN", "value": None},
        ],
        "workload_config": "first file\n",
        "run_script_config": "second file\n",
    }
    run = run_script(script, tmp_path, values, pods=1)
    assert run.outcome.succeeded
    assert "first file\nsecond file\n" in run.log()
    assert "/launch-workload.sh\n" in run.log()


@pytest.mark.parametrize(("after", "succeeded"), [("echo Training completed", False), ("sleep 0.5; step 1", True)])
def test_a_launcher_that_hides_torchruns_failure_does_not_succeed(tmp_path, after, succeeded):
    script = f"torchrun --master-addr $MASTER_ADDR --master-port $MASTER_PORT --no-python false\n{after}"
    assert run_script(script, tmp_path, pods=1).outcome.succeeded == succeeded
