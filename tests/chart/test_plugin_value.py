"""`training.plugin` before any of it runs: what is refused, where its text goes, and what counts as a credential."""

import pytest

from pilothouse.clients import helm
from pilothouse.errors import InputError
from pilothouse.releases.deploy import check_plans
from pilothouse.values.recipes import request_for
from pilothouse.values.rendering import render_all
from pilothouse_pod.spec.plugin import mistakes_in
from pilothouse_pod.spec.recipe import without_secrets
from support import ROOT
from support.commands import chart, cli, refusal

RECIPE = "llama3-8b-bf16"
HOOK = "def configure(config):\n    pass\n"
CALLBACK = (
    "from megatron.bridge.training.callbacks import Callback\n\nclass Mine(Callback):\n    def {}(self, c): ...\n"
)
ORDINARY = """
token = tokens[0]
token=tokens[1]
first_token = batch.input0
KEY = layer1_name
key = "train/loss"
key = "decoder.layers.0.mlp.linear_fc1"
stop_token = "<|im_end|>"
stop_token = "Assistant:"
LOSS_KEY = "lm loss"
STATE_KEY = "iteration"
LAYER_KEY = "linear_fc1"
names = {"loss per token": "lm loss"}
token: torch.float32 = f"{prefix}_token1"  # one loss per token: float32
api_key = os.environ["WANDB_API_KEY"]
rows.sort(key=lambda row: row.loss2)
if token == "Assistant1": ...
"""
SECRETS = (
    'password = "{}"',
    "api_key: str = '{}'",
    'os.environ["WANDB_API_KEY"] = "{}"',
    'os.environ.setdefault("HF_TOKEN", "{}")',
    'login(token="{}")',
    'config = {{"client_secret": "{}"}}',
    'os.system("export DB_PASSWORD={}; run")',
    'URL = "https://me:{}@example.com"',
)


def with_plugin(text, *sets):
    return chart(*sets, recipe=RECIPE, values={"training.plugin": text})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("x = 1\ndef configure(config)\n", "line 2"),
        (HOOK + "return 1\n", "line 3"),
        ("", "no hook"),
        ("def main():\n    configure = 1\n", "no hook"),
        (HOOK + "def foward_step(state, data, model): ...\n", "line 3: foward_step"),
        (HOOK + "callback = []\n", "line 3: callback "),
        ("def Configure(config): ...\n", "line 1: Configure"),
        (HOOK + "def on_train_start(context): ...\n", "line 3: on_train_start"),
        (CALLBACK.format("on_train_start") + HOOK, "line 3: nothing uses the class Mine"),
        (CALLBACK.format("on_train_step_ended") + "callbacks = [Mine()]\n", "on_train_step_end?"),
        ("configure = " + "(" * 5000, "line 1"),
        ("configure = " + "-" * 40000 + "1", "training.plugin"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_found_in_the_text(text, named):
    (found,) = mistakes_in(text)
    assert named in found


@pytest.mark.parametrize(
    "text",
    [
        *(path.read_text() for path in sorted(ROOT.glob("examples/plugins/*.py"))),
        "from mine import forward_step\n",
        "from mine import *\n",
        "import sys\nif sys.argv:\n    callbacks = []\n",
        "def forward(x): ...\n" + "def configure(config):\n    forward('\\d')\n",
    ],
    ids=lambda value: value[:30],
)
def test_a_sound_plugin_has_none(text):
    assert mistakes_in(text) == []


def test_the_command_names_the_users_file_and_runs_none_of_it(tmp_path):
    file, mark = tmp_path / "mine.py", tmp_path / "ran"
    file.write_text(f"open({str(mark)!r}, 'w')\n{HOOK}")
    assert cli("plan", RECIPE, "--set-file", f"training.plugin={file}").code == 0 and not mark.exists()
    file.write_text(HOOK + "def forward_step(:\n")
    result = cli("plan", RECIPE, "--set-file", f"training.plugin={file}")
    assert result.code == 2 and f"{file}, line 3" in result.err


@pytest.mark.parametrize(
    ("text", "named"), [("plugins/z loss.py", "--set-file"), ("x = 1\n", "no hook"), (HOOK + "#" * 50000, "50,000")]
)
def test_helm_alone_refuses_what_needs_no_parser(text, named):
    with pytest.raises(InputError, match=named):
        helm.template(request_for(RECIPE, None).with_values({"training.plugin": text}))


@pytest.mark.parametrize("start", ["", 'password = "hunter22"\n'], ids=["plain", "in the Secret"])
def test_a_syntax_error_in_a_values_file_is_refused(start):
    message = refusal(recipe=RECIPE, values={"training.plugin": start + "def configure(:\n"})
    assert "syntax error" in message and "hunter22" not in message


def test_ordinary_python_comes_through_intact_however_it_was_saved():
    text = HOOK + ORDINARY
    rendered = with_plugin("\ufeff" + text.replace("\n", "\r\n"))
    assert rendered.allocation["plugin"] == rendered.plugin == text
    assert without_secrets({"training": {"plugin": text}})[0]["training"]["plugin"] == text
    assert len(rendered.run.plugin) == 12


@pytest.mark.parametrize("name", ["API_KEY", "wandb_key", "HF_TOKEN", "DB_PASS"])
def test_a_weak_credential_is_still_one_and_its_masked_copy_is_not_deployed(name):
    text = f'{HOOK}{name} = "changeme"\n'
    rendered = with_plugin(text)
    assert rendered.plugin == text and "changeme" not in rendered.text
    stored = without_secrets({"training": {"plugin": text}})[0]
    with pytest.raises(InputError, match="line 3"):
        check_plans(request_for(RECIPE, None).with_values(stored))


def test_a_change_of_it_is_one_that_running_pods_can_take():
    saves = "training.checkpoint.interval=10,artifacts.bucket=logs"
    old, new = (with_plugin(text, saves) for text in (HOOK, HOOK + "callbacks = []\n"))
    assert old.allocation["fixed"] == new.allocation["fixed"]
    assert old.run.revision != new.run.revision and old.run.plugin != new.run.plugin


def test_a_credential_in_a_phases_own_is_only_in_secrets_and_in_no_digest():
    def phases(secret):
        texts = [HOOK + line.format(secret) + "\n" for line in SECRETS]
        own = [{"plugin": text} for text in (*texts, None)]
        entries = [{"name": f"p{n}", "training": {"steps": 50} | each} for n, each in enumerate([{}, *own])]
        values = {"phases": entries, "training": {"plugin": HOOK, "mode": "train", "data": {"allowMock": True}}}
        parts = render_all(request_for(RECIPE, None).with_values(values | {"artifacts.bucket": "logs"}))
        assert [each.plugin for each in parts] == [HOOK, *texts, ""]
        assert not any(secret in each.text for each in parts) and secret not in str(without_secrets(values)[0])
        return [(each.run.plugin, each.run.revision, each.allocation["phaseEntry"]) for each in parts]

    assert phases("Hunter22xyz") == phases("Another3abc")
