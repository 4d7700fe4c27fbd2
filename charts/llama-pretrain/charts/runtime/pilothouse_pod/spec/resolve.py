"""`resolve()` turns what the chart rendered into the run. The pod and the `pilothouse` command both call it."""

import json
import re
from dataclasses import replace

from pilothouse_pod.records import jsonform
from pilothouse_pod.spec.allocation import Allocation, Draft, Known
from pilothouse_pod.spec.checkpoints import resolve_checkpoints
from pilothouse_pod.spec.curve import resolve_curve, resolve_shape
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.evaluation import resolve_evaluation
from pilothouse_pod.spec.inputs import resolve_data, resolve_order, resolve_preparation, resolve_validation
from pilothouse_pod.spec.lengths import scheduled_steps
from pilothouse_pod.spec.model_config import check_asked_rope, check_model_config
from pilothouse_pod.spec.origin import resolve_origin
from pilothouse_pod.spec.plugin import check_plugin
from pilothouse_pod.spec.reading import read_settings, refuse_unsupported, rules_of
from pilothouse_pod.spec.run import Probe, Run
from pilothouse_pod.spec.settings import NO_MEAN_OF_ADAPTERS, SETTINGS
from pilothouse_pod.spec.sizes import resolve_sizes
from pilothouse_pod.spec.training_defaults import resolve_batch, resolve_length, resolve_rate, resolve_steps
from pilothouse_pod.spec.tuning import resolve_tuning


def resolve(allocation: Allocation) -> Run:
    """It raises nothing for the user's mistakes. They are in `Run.refusals`, and a run that has any must not start."""
    draft = Draft(allocation, allocation.run)
    try:
        for step in _STEPS:
            step(draft)
    except RecursionError:
        draft.refuse("training.modelConfig is nested too deeply to read; give the model's config.json")
    refusals = draft.run.refusals + (draft.run.problems if draft.run.check_layout else ())
    draft.set(refusals=tuple(dict.fromkeys(refusals)))
    return draft.run


def resolve_json(text: str | bytes, known: Known | None = None) -> Run:
    allocation = jsonform.load(Allocation, json.loads(text))
    return resolve(replace(allocation, known=known) if known else allocation)


def _copy_plain_settings(draft: Draft) -> None:
    """Each goes to its field as it is."""
    for setting in SETTINGS.values():
        value = draft.get(setting.key)
        if setting.field and value is not None:
            part, _, name = setting.field.rpartition(".")
            if part:
                draft.set_in(part, **{name: value})
            else:
                draft.set(**{name: value})


def _check_schedule(draft: Draft) -> None:
    run = draft.run
    if run.learning_rate is not None and (run.min_learning_rate or 0) > run.learning_rate:
        draft.refuse(
            f"training.minLearningRate={run.min_learning_rate:g} is above "
            f"training.learningRate={run.learning_rate:g}; lower it"
        )
    if run.steps and (run.warmup_steps or 0) >= (steps := scheduled_steps(draft)):
        draft.refuse(f"training.warmupSteps={run.warmup_steps} must be below training.steps={steps}")


def _resolve_outputs(draft: Draft) -> None:
    ranks = []
    for word in draft.get("profile.ranks"):
        if word.isascii() and word.isdecimal() and len(word) < 10 and int(word) < draft.run.gpus:
            ranks.append(int(word))
        else:
            draft.refuse(f"training.profile.ranks has {word}; ranks run from 0 to {draft.run.gpus - 1}")
    end_step = draft.get("profile.endStep") or draft.run.profile.start_step + 1
    draft.set_in("profile", end_step=end_step, ranks=tuple(ranks))

    run, profile = draft.run, draft.run.profile
    if not profile.is_on:
        for key in ("profile.endStep", "profile.ranks", "profile.startStep"):
            if key in draft.given:
                draft.refuse(
                    f"training.{key} is set but no profiler is on; set training.profile.nsys, .pytorch or .memory"
                )
    elif profile.nsys and profile.pytorch:
        draft.refuse("training.profile.nsys and training.profile.pytorch cannot run together; choose one")
    elif run.steps and not profile.start_step < end_step <= run.steps:
        draft.refuse(
            f"the profile from step {profile.start_step} to step {end_step} does not fit in {run.steps} steps; "
            "change training.profile.startStep, .endStep or training.steps"
        )
    elif profile.start_step < run.origin.step and (draft.known.settings is None or draft.known.is_foreign):
        text = f"training.profile.startStep={profile.start_step} is before {run.origin.step}, where this run begins"
        if run.phase.parent:  # the top level's, which an earlier phase takes
            draft.notice(f"{text}, so this phase is not profiled")
        elif run.training_stage.trains:
            draft.refuse(f"{text}; give a later step")
    if (run.wandb.name or run.wandb.entity) and not run.wandb.project:
        draft.refuse("training.wandb has no project, so nothing would be logged; set training.wandb.project")


def _resolve_export(draft: Draft) -> None:
    """The chart has decided whether there is one, and its folder."""
    run = draft.run
    if not run.export.folder:
        return
    draft.set_in("export", merge=bool(draft.get("export.merge")), step=draft.get("export.step"))
    if draft.get("export.merge") and not run.trains_adapter:
        draft.refuse(
            f"training.export.merge is for an adapter, and training.task={run.task} exports a whole model anyway; "
            "unset it"
        )


def _resolve_average(draft: Draft) -> None:
    run = draft.run
    entries = tuple(each if each.isdecimal() else draft.absolute(each) for each in draft.get("export.average") or ())
    if not entries:
        return
    draft.set_in("export", average=entries)
    if not run.export.folder or run.training_stage.trains:  # which would prune them, and give up its own export
        draft.refuse("training.export.average is for a release that only exports; use `pilothouse export --average`")
    elif run.trains_adapter:
        draft.refuse(f"this run trains an adapter, and {NO_MEAN_OF_ADAPTERS}")
    elif run.export.step is not None:
        draft.refuse("training.export.step and training.export.average both say what to export; give one of them")
    elif len(set(entries)) < max(len(entries), 2) or not all(re.match("[0-9]{1,12}$|/", each) for each in entries):
        draft.refuse(
            f"training.export.average={','.join(entries)} must list two or more different steps or absolute paths"
        )


def _resolve_checks(draft: Draft) -> None:
    def is_on(name: str) -> bool:
        return draft.allocation.checks.get(name) is not False

    draft.set(
        check_layout=is_on("layout"),
        check_export=is_on("export"),
        check_masked_failure=is_on("maskedFailure"),
        check_artifacts=is_on("artifacts"),
        check_hardware=is_on("hardware") and not draft.run.embedded,
        check_settings=is_on("settings"),
        check_early_stop=is_on("earlyStop"),
        check_checkpoints=is_on("checkpoints"),
    )


def _resolve_monitors(draft: Draft) -> None:
    run, engine, given = draft.run, engine_of(draft.run), draft.allocation.resilience
    draft.set_in(
        "resilience",
        watchdog=given.get("watchdog", engine.built_in or engine.only_probes),
        max_attempts_without_progress=int(given.get("maxAttemptsWithoutProgress", 3)),
        straggler_report_s=given.get("stragglerReport", 0),
    )
    if "stragglerReport" in given and not engine.has_script:
        draft.refuse(
            f"resilience.stragglerReport is a feature of Megatron-Bridge, and the engine is {run.engine}; unset it"
        )
    elif "stragglerReport" in given and (run.profile.nsys or run.profile.pytorch):
        draft.refuse(
            "resilience.stragglerReport and training.profile both need CUPTI, which serves one at a time; unset one"
        )

    can_skip = SETTINGS["checkpoint.skipSteps"].works_on(run.engine)
    can_restart = run.checkpoint.folder and run.resilience.max_restarts
    by_default = run.mode == "train" and run.task == "pretrain" and can_skip and can_restart
    if given.get("onLossSpike", "rollback" if by_default else "alert") != "rollback":
        if "maxRollbacks" in given:
            draft.refuse(
                "resilience.maxRollbacks is set but a spike is only recorded; set resilience.onLossSpike=rollback"
            )
        return
    draft.set_in("resilience", max_rollbacks=int(given.get("maxRollbacks", 6)))
    if not can_skip:
        draft.refuse(
            f"resilience.onLossSpike=rollback must be able to skip batches, which the {run.engine} engine cannot; "
            "use alert"
        )
    elif not can_restart:
        draft.refuse(
            "resilience.onLossSpike=rollback needs checkpoints and restarts; "
            "set training.mode=train, and workload.max_workload_restarts above 0"
        )


def _resolve_probe(draft: Draft) -> None:
    run, given = draft.run, draft.allocation.probe
    only_probes = engine_of(run).only_probes
    if "burnIn" in given and not only_probes:
        draft.refuse(
            f"probe.burnIn={given['burnIn']}s would delay every attempt; "
            "use it with the probe recipe, or `pilothouse accept --burn-in`"
        )
    if only_probes or draft.allocation.checks.get("probe", run.mode == "train" and not run.embedded):
        probe = Probe(
            enabled=True,
            timeout_s=given.get("timeout", Probe.timeout_s),
            burn_in_s=given.get("burnIn", 0),
            pass_mark=0.0 if run.embedded else draft.allocation.pass_mark,
            racks=given.get("racks", {}),
        )
        draft.set(probe=probe)
    elif given:
        draft.notice("the values under probe have no effect, as the probe is off; set checks.probe=true")


def _check_engine(draft: Draft) -> None:
    if engine_of(draft.run).built_in:
        rules_of(draft.run.engine).check(draft)


# In order. A step may read what those before it have set.
_STEPS = (
    read_settings,
    refuse_unsupported,
    _copy_plain_settings,
    _resolve_checks,
    check_plugin,
    check_model_config,
    check_asked_rope,
    resolve_sizes,
    resolve_origin,
    resolve_length,
    resolve_batch,
    resolve_steps,
    resolve_shape,
    resolve_rate,
    _check_schedule,
    resolve_curve,
    _resolve_outputs,
    resolve_tuning,
    resolve_data,
    resolve_validation,
    resolve_order,
    resolve_checkpoints,
    resolve_preparation,
    _resolve_export,
    _resolve_average,
    resolve_evaluation,
    _resolve_monitors,
    _resolve_probe,
    _check_engine,
)
