"""The supervisor around a launcher, through the real chart."""

import json
import shutil

import pytest

from pilothouse_pod.records import termination
from pilothouse_pod.spec.overrides import LAUNCHER_VARIABLES
from support.launchers import Recorder, run_script

AWKWARD = ["a b", 'it\'s "quoted"', "a=b=c", "$(touch pwned)", "`id`", "${a.b}", "$(NNODES)", "$$", "*", "", "é\n\\"]
TOKEN = "hf_" + "Zq" * 17


@pytest.fixture(scope="module")
def talkative(tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "with space"
    script = """
    python3 -c 'import json, os, sys; print("SEEN", json.dumps([sys.argv[1:], dict(os.environ)]))' "$@"
    echo "leak $HF_TOKEN $DB_PASSWORD https://me:sw0rdfish@example.com" >&2
    echo "token: $HF_TOKEN" > "$PILOTHOUSE_OUTPUT_DIR/config.yaml"
    echo "$DB_PASSWORD" > "$PILOTHOUSE_OUTPUT_DIR/odd.LOG.1"
    [[ $HF_TOKEN == hf_Zq* ]] && echo "the token arrived"
    setsid sleep 1000 &
    printf 'no newline'
    """
    values = {
        "workload.defaultArguments": ["nodes=${NNODES}/${JOB_COMPLETION_INDEX}", 1000000],
        "workload.arguments": [*AWKWARD, "logger.api_key=open-sesame"],
        "workload.hfToken": TOKEN,
        "workload.envs": [{"name": "DB_PASSWORD", "value": "correct horse"}, {"name": "BIG", "value": 2097152}],
    }
    return run_script(script, out, values)


def seen(run, index=0):
    return json.loads(run.log(index).split("SEEN ")[1].split("\n")[0])


def test_arguments_arrive_one_word_each_with_only_the_launcher_variables_filled_in(talkative):
    assert seen(talkative, 1)[0] == ["nodes=2/1", "1000000", *AWKWARD, "logger.api_key=[redacted]"]


def test_a_launcher_gets_its_variables(talkative):
    env = seen(talkative, 1)[1]
    assert all(env[name] for name in LAUNCHER_VARIABLES)
    assert [env[name] for name in ("NNODES", "GPUS_PER_NODE", "WORLD_SIZE", "BIG")] == ["2", "2", "4", "2097152"]
    assert env["ARTIFACT_DIR"] == str(talkative.out)


def test_no_secret_reaches_a_log_or_an_artifact(talkative):
    assert "the token arrived" in talkative.log()
    stored = "".join(path.read_text() for path in talkative.out.rglob("*") if path.is_file())
    assert "token: [redacted]" in stored
    for secret in (TOKEN, "correct horse", "sw0rdfish", "open-sesame"):
        assert secret not in stored + talkative.console()


def test_each_pod_publishes_its_values_command_versions_and_environment(talkative):
    start = talkative.record("start.json", 1)
    assert (start["format"], start["index"], start["run"]["gpus"]) == (1, 1, 4)
    assert start["launcher"][2] == "nodes=2/1"
    assert {"python", "pilothouse", "torch"} <= start["versions"].keys()
    assert (start["env"]["BIG"], start["env"]["HF_TOKEN"]) == ("2097152", "[redacted]")
    assert "HOME" not in start["env"]
    assert "no newline\n" in talkative.log(1)


def test_success_leaves_no_background_process(talkative):
    assert (talkative.outcome.succeeded, talkative.leftovers) == (True, [])


def test_a_failure_on_one_pod_is_the_runs_result_and_its_termination_message(tmp_path):
    script = "((JOB_COMPLETION_INDEX)) && echo 'ValueError: oh no' && exit 7; sleep 1000"
    # The pod's own folder is deleted when it ends.
    keep_message = f'ln -s "{tmp_path}/$JOB_COMPLETION_INDEX" "$PILOTHOUSE_TERMINATION_LOG"'
    run = run_script(f"{keep_message}; meet; {script}", tmp_path / "out")
    assert (run.outcome.succeeded, run.watcher.pods[1].exit_code) == (False, 7)
    for index in (0, 1):
        message = termination.parse((tmp_path / str(index)).read_text())
        assert (message.kind, message.node, message.evidence) == ("unknown", "local-1", "ValueError: oh no")
    assert run.outcome.reason == message.sentences()


def test_the_log_is_published_while_the_run_goes_on(tmp_path):
    script = 'echo early-"bird"; until grep -rq early-bird "$ARTIFACT_DIR"/pods/*/*/log-*; do sleep 0.2; done'
    assert run_script(script, tmp_path, {"workload.timeLimit": 60}, pods=1).outcome.succeeded


class FolderBreaker(Recorder):
    def __init__(self, out):
        super().__init__()
        self.out = out

    def output(self, pod, lines):
        super().output(pod, lines)
        if b"break it" in lines:
            (self.out / "pods").rename(self.out / "gone")
            (self.out / "pods").touch()  # unwritable even for root
        if b"cannot write to the artifact folder" in lines:
            shutil.rmtree(self.out / "gone")
            (self.out / "pods").unlink()
            (self.out / "mended").touch()


def test_a_failing_artifact_folder_never_ends_training_and_loses_no_log(tmp_path):
    script = """
    until compgen -G "$ARTIFACT_DIR/pods/*/*/log-*" >/dev/null; do sleep 0.1; done
    echo "break it"
    until [[ -e $ARTIFACT_DIR/mended ]]; do echo tick; sleep 0.2; done
    echo "the end"
    """
    run = run_script(script, tmp_path, {"workload.timeLimit": 60}, FolderBreaker(tmp_path), pods=1)
    assert run.outcome.succeeded
    assert "break it" in run.log()
    assert "the end" in run.log()
    assert run.record("start.json")["index"] == 0


def test_environment_layers_from_tuning_to_the_users(tmp_path):
    plugin = tmp_path / "set_nccl_env.sh"
    names = "NCCL_NVLS_ENABLE NCCL_SOCKET_IFNAME NCCL_DEBUG NCCL_ALGO NCCL_TUNER_CONFIG_PATH".split()  # noqa: SIM905
    plugin.write_text("echo hello\n" + "".join(f"export {name}=plugin\n" for name in names))
    values = {
        "training": {"engine": "bridge", "model": "llama3_8b", "precision": "bf16"},
        "network.ncclTunerConfig": "/no/such/tuner.txtpb",
        "network.ncclSettings": [{"name": name, "value": "settings"} for name in ("NCCL_DEBUG", "NCCL_ALGO")],
        "workload.envs": [{"name": "NCCL_INIT_SCRIPT", "value": str(plugin)}, {"name": "NCCL_ALGO", "value": "envs"}],
    }
    run = run_script("true", tmp_path / "out", values, pods=1)
    env = run.record("start.json")["env"]
    assert [env[name] for name in names] == ["plugin", "lo", "settings", "envs", "plugin"]
    assert env["NCCL_GRAPH_REGISTER"] == "0"
    assert "there is no /no/such/tuner.txtpb" in run.log()
    assert "NCCL_ALGO=envs replaces the network plugin's plugin" in run.log()
