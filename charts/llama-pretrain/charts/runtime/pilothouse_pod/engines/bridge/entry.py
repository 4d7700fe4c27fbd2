"""Runs a Megatron-Bridge script unchanged, with a hook where Bridge finalises its configuration.

The hook applies what no override can express, lets Bridge validate, and compares the result with what was asked for.
Nothing of Bridge's is imported before the script imports it, because a script may first set up paths and variables.
"""

import contextlib
import importlib.abc
import importlib.util
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from pilothouse_pod.checkpoints import checksums, readers
from pilothouse_pod.engines.bridge import (
    examples,
    experts,
    outliers,
    overriding,
    plugin_errors,
    profiling,
    proving,
    repairs,
    resharding,
    resuming,
    rope,
    saved,
    saving,
)
from pilothouse_pod.engines.bridge.loggers import replace_loggers
from pilothouse_pod.engines.bridge.plugin import Plugin, expectations
from pilothouse_pod.engines.bridge.rank_zero import name_parent, report, warn
from pilothouse_pod.engines.bridge.saved import Saved, saved_in
from pilothouse_pod.engines.command import Command, EntryOptions, Expectation
from pilothouse_pod.engines.megatron_datasets import repair_datasets
from pilothouse_pod.records.exit_codes import refuse
from pilothouse_pod.spec.overrides import assignments
from pilothouse_pod.spec.run import Run
from pilothouse_pod.spec.validation import validated_pairs

_BOOTSTRAPPED = "PILOTHOUSE_BOOTSTRAPPED_SCRIPT"


def enter(run: Run, command: Command, overrides: Sequence[str]) -> int:
    entry, (script, *words) = command.entry, command.argv
    assert entry
    script = os.environ.pop(_BOOTSTRAPPED, script)
    name = os.path.basename(script)
    if name == "bootstrap.py":
        _reenter_after_exec()
    if name in ("bootstrap.py", "run_script.py"):  # their dry run would end before the configuration is final
        words = [word for word in words if word != "--dryrun"]
    _when_imported("megatron.bridge.training.pretrain", lambda module: _install_hook(module, run, entry, overrides))
    sys.argv = [script, *words]
    sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
    with plugin_errors.reporting(entry.plugin):
        runpy.run_path(script, run_name="__main__")
    return 0


def _install_hook(pretraining: ModuleType, run: Run, entry: EntryOptions, overrides: Sequence[str]) -> None:
    finalise = getattr(pretraining, "runtime_config_update", None)
    if entry.plugin and not (finalise and hasattr(pretraining, "_pretrain")):
        sys.exit(refuse("training.plugin cannot enter this release of Megatron-Bridge; use another workload.image"))
    if not finalise:
        warn("this Megatron-Bridge has no runtime_config_update, so its configuration is not fixed or checked")
        return

    def finalise_ours(config: Any) -> None:
        plugin = Plugin(entry.plugin) if entry.plugin else None
        if entry.packs and run.task != "dpo":
            examples.replace_dataset(config, entry.packs)
        if run.resilience.straggler_report_s:
            repairs.report_stragglers(config, run.resilience.straggler_report_s)
        stream = _stream_of(config, run, entry)
        overriding.apply(config, entry.settings)
        changes, lost = plugin.configure(config, run, entry.expected) if plugin else ([], [])
        overridden, expected = assignments([*overrides, *changes]), expectations(entry.expected, changes)
        repairs.repair(config, entry.validation_paths)
        repairs.skip(config, entry.skipped)
        resumed = saved_in(config.checkpoint.load)
        needs_weights = not resumed or _keeps_needing_weights(config)
        weights = saved_in(config.checkpoint.pretrained_checkpoint) if needs_weights else None
        if resumed and run.learning_rate is None and "optimizer.lr" not in overridden:
            floor = run.min_learning_rate is None and "optimizer.min_lr" not in assignments(changes)
            resuming.keep_rates(config, resumed, floor=floor)
        expected = _match_checkpoint(config, resumed, expected) if resumed else expected
        comparison = overriding.OverrideCheck(config, expected)
        with _without_weights(config) if run.dry_run else contextlib.nullcontext():
            finalise(config)
        undone, doubts = comparison.differences()
        given = [*overridden, *rope.asked_for(run)]
        if weights:
            undone += saved.checkpoint_differences(config.model, weights, given)
        if resumed and config.model.vocab_size not in (None, resumed.get("model.vocab_size")):
            undone += saved.checkpoint_differences(config.model, resumed, given, "vocab_size")
        _check_settings(config, run, lost + undone, doubts)
        for problem in resuming.load_problems(config, resumed, weights):
            sys.exit(refuse(problem))
        if plugin:
            plugin.join(pretraining, config)
        if run.dry_run:
            config.to_yaml(config.logger.save_config_filepath)
            config.print_yaml()
            sys.exit(0)
        resuming.prepare_load(config, resumed)
        _repair_training(config, run, entry, stream)
        replace_loggers(config, run, entry, overrides)
        _around_training(pretraining, config, run, _with_model_changes(entry, changes), resumed, weights, stream)
        if run.task == "dpo":
            from pilothouse_pod.engines.bridge.preferences import serve_pairs  # which imports Bridge

            serve_pairs(
                pretraining, config, entry.packs, stream and stream.packs_for, resumed, weights, validated_pairs(run)
            )

    vars(pretraining)["runtime_config_update"] = finalise_ours


def _with_model_changes(entry: EntryOptions, changes: Sequence[str]) -> EntryOptions:
    """A plugin's changes of the model count in a proof as the user's overrides do."""
    if not entry.proof:
        return entry
    words = [entry.proof.model_overrides, *(word for word in changes if word.startswith("model."))]
    return replace(entry, proof=replace(entry.proof, model_overrides=" ".join(words).strip()))


def _keeps_needing_weights(config: Any) -> bool:
    """Those that it starts from. An adapter's checkpoint lacks them, and in DPO they are the reference model."""
    return bool(config.peft or getattr(config, "dpo", None))


def _match_checkpoint(config: Any, resumed: Saved, before: Sequence[Expectation]) -> list[Expectation]:
    """Takes over the settings that the checkpoint's optimizer needs, and returns the expectations that still hold."""
    kept = resuming.match_checkpoint(config, resumed)
    expected = []
    for each in before:
        (key,) = assignments([each.word])
        if key in kept and each.asked_in:
            needed = overriding.word_of(key, kept[key])
            way_out = "leave that out, or start from its weights alone with training.checkpoint.pretrained"
            sys.exit(refuse(f"{resumed.path} needs {needed}, and {each.asked_in} gives {each.word}; {way_out}"))
        if key.replace("ddp.", "mixed_precision.") not in kept:
            expected.append(each)
    if kept:
        words = " ".join(overriding.word_of(key, value) for key, value in kept.items())
        warn(f"the run keeps what the optimizer in {resumed.path} was saved with: {words}")
    return expected


def _check_settings(config: Any, run: Run, undone: list[str], doubts: list[str]) -> None:
    warnings = doubts if run.check_settings else [*undone, *doubts]
    for text in warnings:
        warn(text)
    if undone and run.check_settings:
        sys.exit(refuse(f"{'; '.join(undone)}. Set checks.settings=false to train regardless"))
    if config.optimizer.min_lr is not None and config.optimizer.min_lr > config.optimizer.lr:
        rates = f"{config.optimizer.min_lr} is above the peak of {config.optimizer.lr}"
        sys.exit(refuse(f"the final learning rate {rates}; lower training.minLearningRate"))


def _stream_of(config: Any, run: Run, entry: EntryOptions) -> Any:
    if not entry.stream:
        return None
    from pilothouse_pod.engines.bridge.streaming import StreamedData  # which imports Bridge

    return StreamedData(config, run, entry.stream)


def _repair_training(config: Any, run: Run, entry: EntryOptions, stream: Any) -> None:
    """A benchmark on made-up data that saves nothing runs NVIDIA's code as it is."""
    if config.checkpoint.async_save:
        repairs.allow_for_no_nvrx(config.checkpoint)
    if config.checkpoint.save:
        saving.repair_saves(resuming.layout_key(run.layout))
        resharding.list_places_in_saves()
    uses_checkpoints = config.checkpoint.save or config.checkpoint.load or config.checkpoint.pretrained_checkpoint
    if uses_checkpoints and not checksums.install():
        warn("checkpoints get no checksums, as that needs xxhash and torch 2.7 or later in the image")
    dataset = config.dataset
    if getattr(dataset, "blend", None) or getattr(dataset, "blend_per_split", None):
        repair_datasets(entry.separator)
    if examples.packing(dataset) and dataset.dataloader_type == "cyclic" and not dataset.data_sharding:
        examples.serve_evenly(config, stream and stream.packs_for)
    if run.mode == "train" or run.data.own:
        if config.model.mtp_num_layers:
            examples.mask_prediction_layers()
        if config.model.num_moe_experts:
            experts.repair_experts(config, entry.scored_share)


def _around_training(
    pretraining: ModuleType,
    config: Any,
    run: Run,
    entry: EntryOptions,
    resumed: Saved | None,
    weights: Saved | None,
    stream: Any,
) -> None:
    train, loads_optimizer = pretraining.train, config.checkpoint.load_optim
    reshards = resuming.must_reshard(config, resumed, run.layout)
    config.checkpoint.load_optim = loads_optimizer and not reshards
    held = _hold_other_runs_checkpoints(config, resumed, weights)

    def prepare_and_train(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(train).bind(*arguments, **keywords).arguments
        model, optimizer, groups = given["model"], given["optimizer"], given["pg_collection"]
        state, data = given["global_state"], given["train_data_iterator"]
        config.checkpoint.load_optim = loads_optimizer
        if resumed and reshards:
            resuming.reshard(resumed, model, optimizer, given["scheduler"], groups)
        elif resumed and loads_optimizer:
            resuming.recover(resumed, model, optimizer)
        if run.curve:
            resuming.place_schedule(given["scheduler"], run, state.train_state.step, entry.skipped)
        saving.gather_true_weights(model, optimizer)
        repairs.skip_first_steps(state, data, groups)
        if run.resilience.max_rollbacks and run.task == "pretrain":
            loaded = resumed.path if resumed else None
            outliers.drop_outliers(state, optimizer, loaded, lambda each: report(entry.journal, each))
        first = resumed or weights
        if first and run.checkpoint.folder and first.path.parent != Path(run.checkpoint.folder):
            name_parent(entry.journal, first.path)
        trainer = proving.Trainer(state=state, model=model, optimizer=optimizer, data=data, groups=groups)
        proved = bool(entry.proof and proving.prove_checkpoints(run, entry.proof, trainer, first))
        if entry.validation:
            from pilothouse_pod.engines.bridge.validating import validate_on_fixed_examples  # which imports Bridge

            validate_on_fixed_examples(
                run, entry.validation, trainer, first.path if first else None, stream, proved=proved
            )
        with profiling.tracing(run, state, entry.output):
            result = train(*arguments, **keywords)
        held.close()  # not after a failure or a stop, as the next attempt needs them again
        return result

    vars(pretraining)["train"] = prepare_and_train


def _hold_other_runs_checkpoints(config: Any, *loaded: Saved | None) -> contextlib.ExitStack:
    """Keeps their runs from pruning them: until this one has saved, or for an adapter or DPO until it ends."""
    held = contextlib.ExitStack()
    for each in loaded:
        if each and each.path.parent != Path(config.checkpoint.save or "") and os.environ.get("RANK") == "0":
            held.enter_context(readers.reading(each.path))
    if config.checkpoint.save and not _keeps_needing_weights(config):
        saving.when_finishing(lambda _: held.close())
    return held


@contextlib.contextmanager
def _without_weights(config: Any) -> Iterator[None]:
    """Bridge's validation wants the folder of the pretrained weights to exist, and a dry run has not imported them."""
    folder = config.checkpoint.pretrained_checkpoint
    if folder:
        config.checkpoint.pretrained_checkpoint = "/"
    yield
    config.checkpoint.pretrained_checkpoint = folder


def _reenter_after_exec() -> None:
    """bootstrap.py sets the preset's environment and then execs run_script.py, which needs our hook too."""
    execute = os.execvpe

    def as_entry(file: str, arguments: Sequence[str], env: dict[str, str]) -> None:
        execute(file, [file, *sys.orig_argv[1:]], env | {_BOOTSTRAPPED: arguments[1]})

    vars(os)["execvpe"] = as_entry


def _when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, wanted: str, *_: object) -> ModuleSpec | None:
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            spec = importlib.util.find_spec(name)
            if spec and spec.loader:
                execute = spec.loader.exec_module

                def execute_and_call(module: ModuleType) -> None:
                    execute(module)
                    callback(module)

                vars(spec.loader)["exec_module"] = execute_and_call
            return spec

    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())
