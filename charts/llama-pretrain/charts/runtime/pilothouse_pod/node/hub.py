"""Hugging Face files for the ranks: fetched once per node, so that the ranks can run offline."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pilothouse_pod.engines.command import OFFLINE, Command
from pilothouse_pod.records.artifact_format import FATAL, FAULT, Failure

RETRY_WAITS_S = (2, 10, 30, 60, 120)
_TRY_S = 600
LONGEST_FETCH_S = (len(RETRY_WAITS_S) + 1) * _TRY_S + 1.5 * sum(RETRY_WAITS_S)
_REFUSED, _NO_CLIENT = 3, 4  # exit codes of engines/hub_fetch.py


def prepare(
    command: Command, env: dict[str, str], user: Collection[str], folder: Path, say: Callable[[str], None]
) -> Failure | None:
    """Fills the hub cache, and sets the variables in `env` that point ranks at it, unless the user has set them."""
    repos = list(command.hub_repos)
    # A config that we generated must never enter a cache that outlives the pod.
    own_cache = "HF_HUB_CACHE" not in user and not (repos and "HF_HOME" in user)
    if command.hub_configs and own_cache:
        env["HF_HUB_CACHE"] = str(folder)
        for repo, config in command.hub_configs.items():
            _write_config(folder, repo, config)
            say(f"wrote config.json for {repo} from the model table, so no Hugging Face token is needed")
    else:
        repos += command.hub_configs
    if "HF_HUB_OFFLINE" in user and env["HF_HUB_OFFLINE"].lower() in ("1", "true", "yes", "on"):
        repos = []
    for repo in repos:
        code, message = _fetch(repo, env, say)
        if code == _NO_CLIENT:
            say(f"warning: huggingface_hub is not installed, so {repo} was not fetched")
            return None
        if code == _REFUSED:
            return Failure(
                cause="hub_refused",
                kind=FATAL,
                summary=f"Hugging Face refused access to {repo}.",
                evidence=message,
                advice="Check the name, accept the model's licence, and give a valid token in workload.hfTokenSecret.",
            )
        if code:
            return Failure(
                cause="hub_unreachable",
                kind=FAULT,
                summary=f"{repo} could not be fetched from Hugging Face in {len(RETRY_WAITS_S) + 1} tries.",
                evidence=message,
                advice="Give a token, which raises the rate limit; or put a filled cache on a mount and set HF_HOME "
                "and HF_HUB_OFFLINE=1 in workload.envs.",
            )
    if command.hub_repos or command.hub_configs:
        env |= {name: value for name, value in OFFLINE.items() if name not in user}
    return None


def _write_config(cache: Path, repo: str, config: dict[str, Any]) -> None:
    root, revision = cache / f"models--{repo.replace('/', '--')}", "0" * 40
    for path, text in (
        (root / "snapshots" / revision / "config.json", json.dumps(config)),
        (root / "refs/main", revision),
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _fetch(repo: str, env: dict[str, str], say: Callable[[str], None]) -> tuple[int, str]:
    program = [sys.executable, "-m", "pilothouse_pod.engines.hub_fetch", repo]
    online = {name: value for name, value in env.items() if name not in OFFLINE}
    say(f"fetching the config and tokenizer of {repo}")
    for wait in (*RETRY_WAITS_S, None):
        try:
            result = subprocess.run(
                program, env=online, capture_output=True, text=True, errors="replace", timeout=_TRY_S
            )
            code, message = result.returncode, (result.stdout or result.stderr).strip()[-500:]
        except subprocess.TimeoutExpired:
            code, message = 1, "no answer in 10 minutes"
        if code in (0, _REFUSED, _NO_CLIENT) or wait is None:
            break
        say(f"trying {repo} again in about {wait} s: {message}")
        time.sleep(wait * random.uniform(0.5, 1.5))  # so that the nodes do not all retry in the same second
    return code, message
