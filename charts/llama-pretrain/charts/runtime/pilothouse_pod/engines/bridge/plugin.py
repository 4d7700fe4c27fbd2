"""Loads the user's `training.plugin`, and gives its three hooks to Megatron-Bridge."""

import difflib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pilothouse_pod.engines.bridge import overriding, rules
from pilothouse_pod.engines.bridge.loggers import take_over_wandb_log
from pilothouse_pod.engines.bridge.plugin_errors import OWN_CODE, HookError
from pilothouse_pod.engines.bridge.plugin_figures import Figures
from pilothouse_pod.engines.bridge.rank_zero import say, warn
from pilothouse_pod.engines.command import Expectation
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.plugin import HOOKS, masks_in, mistakes_in
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.settings import settings_by_override

_BY = "training.plugin"
_SCHEDULED_DECAY = ("start_weight_decay", "end_weight_decay")  # they overwrite the optimizer's at every step


class Plugin:
    def __init__(self, path: str) -> None:
        self._figures = Figures()
        self._default: Callable[..., Any] | None = None
        helpers = sys.modules["pilothouse_plugin"] = ModuleType("pilothouse_plugin")
        vars(helpers).update(log=self._figures.log, default_step=self.default_step)
        take_over_wandb_log(self._figures.log)
        text = Path(path).read_text("utf-8")
        for mistake in mistakes_in(text) + masks_in(text):  # `resolve()` has not seen one that holds a credential
            sys.exit(refuse(mistake))
        module = sys.modules["plugin"] = ModuleType("plugin")
        module.__file__ = path
        before = set(sys.path)
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        added = (os.path.join(os.path.abspath(folder), "") for folder in sys.path if folder not in before)
        libraries = [str(sys.modules[name].__file__) for name in ("torch", "megatron.core")]
        OWN_CODE.extend(folder for folder in added if not any(each.startswith(folder) for each in libraries))
        hooks = {name: each for name in HOOKS if not isinstance(each := vars(module).get(name), ModuleType)}
        self._configure, self._callbacks, self._step = map(hooks.get, HOOKS)
        if self._callbacks is None and not (self._configure or self._step):
            raise HookError(None, f"it defines none of {', '.join(HOOKS)}")
        for name in ("configure", "forward_step"):
            if hooks.get(name) is not None and not callable(hooks[name]):
                raise HookError(name, "it must be a function")

    def configure(self, config: Any, run: Run, expected: Sequence[Expectation]) -> tuple[list[str], list[str]]:
        """Returns its changes as overrides, and the user's settings that it has undone."""
        if not self._configure:
            return [], []
        before, names = overriding.snapshot(config), _names(config)
        if not _takes(self._configure, config):
            raise HookError("configure", "it must take one argument, the configuration")
        returned = self._configure(config)
        if returned is not None and returned is not config:
            raise HookError("configure", "it must change the configuration that it is given, and not return another")
        changed = overriding.changes(before, config)
        if "optimizer.weight_decay" in changed:
            for name in (name for name in _SCHEDULED_DECAY if f"scheduler.{name}" not in changed):
                setattr(config.scheduler, name, config.optimizer.weight_decay)
            changed = overriding.changes(before, config)
        for key in changed:
            if why := _why_not(key, run):
                raise HookError("configure", f"it may not change {key}; {why}")
        asked = {key: each for each in expected if each.asked_in for key in assignments([each.word])}
        undone = [
            f"{asked[key].word} (from {asked[key].asked_in}) was changed by {_BY}" for key in changed if key in asked
        ]
        undone += _misspelt(changed, names)
        say(f"[pilothouse] {_BY} changes {' '.join(changed.values()) or 'no setting'}")
        return list(changed.values()), undone

    def default_step(self, state: Any, *arguments: Any, **keywords: Any) -> Any:
        """The forward step that the run would have had: pre-training's, a fine-tune's or DPO's."""
        if not self._default:
            raise HookError(None, "default_step is for use within forward_step")
        return self._default(*arguments, **keywords)

    def join(self, pretraining: ModuleType, config: Any) -> None:
        """Call it once the configuration is final."""
        from megatron.bridge.training.callbacks import Callback, CallbackManager
        from megatron.bridge.training.utils.train_utils import prepare_forward_step_func

        callbacks, run = self._callbacks or [], pretraining._pretrain
        if not (isinstance(callbacks, list | tuple) and all(isinstance(each, Callback) for each in callbacks)):
            raise HookError("callbacks", "it must be a list of instances of Callback, such as [Mine()]")

        def run_with_plugin(*arguments: Any, **keywords: Any) -> Any:
            given = inspect.signature(run).bind(*arguments, **keywords).arguments
            manager = given["callback_manager"] = given.get("callback_manager") or CallbackManager()
            manager.add(list(callbacks))
            self._figures.join(manager)
            self._default = prepare_forward_step_func(given["forward_step_func"], given["state"])
            if self._step:
                step = prepare_forward_step_func(self._step, given["state"])
                given["forward_step_func"] = self._in_training(step, config)
            return run(**given)

        vars(pretraining)["_pretrain"] = run_with_plugin

    def _in_training(self, step: Callable[..., Any], config: Any) -> Callable[..., Any]:
        """Validation keeps the usual step, so that its loss can be compared with that of any other run."""
        if not _takes(step, None, None):
            raise HookError("forward_step", "it must take (state, data_iterator, model)")
        overlaps = getattr(config.model, "overlap_moe_expert_parallel_comm", False)
        if overlaps and not _takes(step, None, None, return_schedule_plan=True):
            raise HookError("forward_step", "it must take return_schedule_plan, or set training.moe.overlap=false")

        def forward_step(data_iterator: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
            if not model.training:
                return self.default_step(None, data_iterator, model, *arguments, **keywords)
            result = step(data_iterator, model, *arguments, **keywords)
            if not (isinstance(result, tuple | list) and len(result) == 2 and callable(result[1])):
                raise HookError("forward_step", "it must return the model's output and a loss function")

            def loss_function(*arguments: Any, **keywords: Any) -> Any:
                loss = result[1](*arguments, **keywords)
                if not (isinstance(loss, tuple | list) and len(loss) in (2, 3) and isinstance(loss[-1], dict)):
                    raise HookError("forward_step", "its loss function must return (loss, tokens, a dict of figures)")
                if not all(hasattr(each, "numel") and each.numel() in (1, 2) for each in loss[-1].values()):
                    raise HookError("forward_step", "each figure of its loss function must be a tensor of [sum, count]")
                return loss

            return result[0], loss_function

        return forward_step


def expectations(expected: Sequence[Expectation], changes: Sequence[str]) -> list[Expectation]:
    """The plugin's changes replace our own choices, and must last as the user's overrides must."""
    kept = [each for each in expected if not assignments([each.word]).keys() & assignments(changes).keys()]
    return kept + [Expectation(word, _BY) for word in changes if not word.endswith(overriding.UNSPELLABLE)]


def _why_not(key: str, run: Run) -> str:
    """Pilothouse has sized, mounted and ordered things by these, and cannot know what the plugin will do."""
    if setting := settings_by_override("bridge").get(key):
        return f"set {f'training.{setting.key}' if setting.is_value else 'it in workload.arguments'} instead"
    if run.curve and re.match("scheduler.lr_(warmup_(iters|fraction)|decay_|wsd_decay_iters)", key):
        return "set training.warmupSteps, training.schedule or training.decay instead"
    if key in ("model", "train", "checkpoint") or (key == "dataset" and run.data.own):
        return "change that section's fields, and do not replace it"
    return next((why for pattern, why in rules.ARGUMENTS.refused_keys.items() if re.fullmatch(pattern, key)), "")


def _names(config: Any) -> dict[str, list[str]]:
    """By section. Some settings are only attributes of a class."""
    return {"": dir(config)} | {name: dir(section) for name, section in vars(config).items()}


def _misspelt(changed: dict[str, str], names: dict[str, list[str]]) -> Iterator[str]:
    """Python lets a plugin set any name. Megatron also reads a few that are no field, so only a near miss is sure."""
    for key in changed:
        section, _, name = key.rpartition(".")
        if name not in names[section]:
            if near := difflib.get_close_matches(name, names[section], 1, 0.8):
                yield f"{_BY} sets {key}, and there is no such setting: the nearest is {near[0]}"
            else:
                warn(f"{_BY} sets {key}, which this configuration did not have, so it may have no effect")


def _takes(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
