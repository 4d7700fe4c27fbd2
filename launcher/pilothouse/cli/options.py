"""Options that several commands share."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pilothouse.cli.output import print_notices
from pilothouse.clients.request import Request
from pilothouse.errors import InputError
from pilothouse.planning.default_layout import with_layout
from pilothouse.text import at_home
from pilothouse.values import flags
from pilothouse.values.inputs import file_sets, read_set_files, read_values_file
from pilothouse.values.models import with_model
from pilothouse.values.phases import hidden_values
from pilothouse.values.recipes import DEFAULT_PLATFORM, HEADLINE, all_recipes, is_file, request_for

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Kubeconfig = Annotated[
    Path | None, typer.Option("--kubeconfig", help="The kubeconfig file. Default: $KUBECONFIG, then ~/.kube/config.")
]
Context = Annotated[
    str | None, typer.Option("--kube-context", "--context", help="The kubeconfig context. Default: the current one.")
]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace", "-n", envvar="PILOTHOUSE_NAMESPACE", help="The Kubernetes namespace. Default: the context's."
    ),
]
Price = Annotated[
    str | None,
    typer.Option("--price", metavar="DOLLARS", help="The price of one GPU-hour. Default: price in the site file."),
]
OnePhase = Annotated[str | None, typer.Option("--phase", help="Show only this phase of a programme.")]
Force = Annotated[
    bool, typer.Option("--force", help="Install even if the plan says that the run does not fit in memory.")
]
SkipChecks = Annotated[
    bool, typer.Option("--skip-checks", help="Install without the cluster checks of `pilothouse doctor`.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", "--dryrun", "-d", help="Check and print, but start nothing.")]

_RECIPE_HELP = f"A name from `pilothouse recipes`, or a values file. Default: {HEADLINE}."
_MODEL_HELP = "The model: a built-in name such as llama3_8b, a Hugging Face name, a folder or a config.json."
_PLATFORM_HELP = (
    "The machine type: a4x (the default), a4x-max, a4, a3ultra, a3mega or local. A GPU name, such as gb200, also works."
)
_NEMO_FLAGS_HINT = (
    "The flags of NeMo's performance scripts, such as -tp 4, also work here. `pilothouse deploy --help` lists them."
)
_VALUES = "Values"


def _recipe_names(incomplete: str) -> list[str]:
    return sorted({recipe.name for recipe in all_recipes() if recipe.name.startswith(incomplete)})


def _option(name: str, kind: Any, info: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


def _parameters(recipe_option: bool, changes: bool, lists_nemo_flags: bool) -> list[inspect.Parameter]:
    def repeated(name: str, *names: str, metavar: str, text: str) -> inspect.Parameter:
        info = typer.Option(*names, metavar=metavar, help=text, rich_help_panel=_VALUES)
        return _option(name, list[str] | None, info)

    def from_flag(flag: flags.Flag, panel: str, hidden: bool = False) -> inspect.Parameter:
        text = flag.help or f"Sets {flag.key}."
        info = typer.Option(
            *flag.names.split(),
            envvar=None if changes else flag.env,
            help=text,
            rich_help_panel=panel,
            metavar="",
            hidden=hidden,
        )
        if flag.kind == "switch":
            return _option(flag.parameter, bool, info, default=False)
        return _option(flag.parameter, str | None, info)

    if recipe_option:
        recipe = typer.Option("--recipe", help="A recipe's name or a values file.", autocompletion=_recipe_names)
    else:
        recipe = typer.Argument(help=_RECIPE_HELP, autocompletion=_recipe_names, show_default=False)
    new_run_options = [
        _option("recipe", str | None, recipe),
        _option("platform", str | None, typer.Option("--platform", "--gpu", "-g", help=_PLATFORM_HELP)),
        _option("model", str | None, typer.Option("--model", help=_MODEL_HELP)),
        _option(
            "name",
            str | None,
            typer.Option("--name", help="The name of the run and its Helm release. Default: the recipe's name."),
        ),
    ]
    return [
        *(() if changes else new_run_options),
        inspect.Parameter("namespace", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Namespace),
        repeated("files", "--values", "-f", metavar="FILE", text="A values file, as in Helm."),
        repeated("sets", "--set", metavar="KEY=VALUE", text="Set one value, as in Helm."),
        repeated("set_strings", "--set-string", metavar="KEY=VALUE", text="Set a value, and keep it as text."),
        repeated("set_files", "--set-file", metavar="KEY=PATH", text="Set a value to the text of a file."),
        *(from_flag(flag, _VALUES) for flag in flags.CLUSTER_FLAGS),
        *(from_flag(flag, "NeMo's performance flags", hidden=not lists_nemo_flags) for flag in flags.NEMO_FLAGS),
    ]


def takes_recipe(
    *,
    as_option: bool = False,
    prefer: str = DEFAULT_PLATFORM,
    changes: bool = False,
    lists_nemo_flags: bool = False,
    chooses_layout: bool = False,
) -> Callable[[Command], Command]:
    """Give a command RECIPE, Helm's value options and the flags of `flags.py`, in place of its `request` parameter.

    A command that also declares `recipe` gets the word as typed, or None. With `as_option` it is `--recipe`.
    With `changes` the values go on top of an earlier run's, so it takes no recipe, and no default from the shell.
    NeMo's flags work on every such command. Only with `lists_nemo_flags` does the help list them; otherwise the
    command's `epilog`, which main.py prints under its help, says where to find them.
    A run that has no layout is given one, unless the command `chooses_layout` itself.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        shared = _parameters(as_option, changes, lists_nemo_flags)

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            taken = {parameter.name: given.pop(parameter.name) for parameter in shared}
            extra = {"recipe": taken["recipe"]} if "recipe" in own else {}
            unset = dict.fromkeys(("recipe", "platform", "model", "name"))  # with `changes`, these are not options
            request = _request(unset | taken, prefer, from_shell=not changes)
            if chooses_layout:
                command(request=request, **extra, **given)
                return

            def as_rendered(request: Request) -> Request:
                from pilothouse.local.runner import local_request

                out = at_home(given.get("out") or Path("runs")).resolve()
                return local_request(request, out) if prefer == "local" else request

            with_layout(
                request,
                lambda request: command(request=request, **extra, **given),
                lambda notice: print_notices([notice]),
                refit=not changes and prefer != "local",
                as_rendered=as_rendered,
            )

        kept = [p.replace(kind=p.KEYWORD_ONLY) for p in own.values() if p.name not in ("request", "recipe")]
        wrapper.__signature__ = inspect.Signature([*kept, *shared])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*kept, *shared]}
        wrapper.epilog = None if lists_nemo_flags else _NEMO_FLAGS_HINT  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _request(given: dict[str, Any], prefer: str, from_shell: bool) -> Request:
    request = request_for(given["recipe"], given["platform"], prefer)
    files = given["files"] or []
    for path in files:
        if path in ("sft", "lora", "dpo") and not Path(path).exists():
            raise InputError(f"-f names a values file here, as in Helm; to fine-tune, write --finetuning {path}")
    request = dataclasses.replace(
        request,
        name=given["name"] or request.name,
        namespace=given["namespace"] or None,
        documents=(*request.documents, *map(read_values_file, files)),
        sets=tuple(given["sets"] or ()),
        set_strings=tuple(given["set_strings"] or ()),
        set_files=tuple(pair for argument in given["set_files"] or () for pair in read_set_files(argument)),
    )
    if request.namespace and not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", request.namespace):
        raise InputError(f"namespace {request.namespace!r} is not a DNS label; use lower-case letters, digits and -")
    used: dict[flags.Flag, str | bool] = {}
    for flag in (*flags.CLUSTER_FLAGS, *flags.NEMO_FLAGS):
        value = given[flag.parameter]
        if value or (value == "" and flag.kind == "list"):  # an empty list clears the recipe's
            used[flag] = value
    users_files = request.documents
    if not is_file(given["recipe"]):
        users_files = users_files[len(users_files) - len(files) :]
    for flag in flags.CLUSTER_FLAGS:  # an environment variable is only a default, which the user's own files override
        if from_shell and flag.env and used.get(flag) == os.environ.get(flag.env, ""):
            default = flags.values_from({flag: used.pop(flag)})
            if not any(file_sets(text, flag.key) for text in users_files):
                request = request.with_values(default, f"${flag.env}")
    values = flags.values_from(used)
    assigned = dict(item.partition("=")[::2] for item in ",".join((*request.sets, *request.set_strings)).split(","))
    for flag in used:
        # A flag that may have come from the environment yields to --set; two typed settings must not disagree.
        if not flag.env and flag.key in assigned and assigned[flag.key].lower() != str(values.get(flag.key)).lower():
            raise InputError(f"{flag.name} and --set {flag.key} give different values; keep one")
    if given["platform"]:
        request = request.with_values({"platform": given["platform"]}, "--platform")
    names = {flag.key: flag.name for flag in used}
    for key, value in values.items():
        request = request.with_values({key: value}, names.get(key, "--log_dir"))
    if from_shell:
        spellings = {flag.key: "/".join(re.findall(r"--\S+", flag.names)) for flag in used}
        print_notices(hidden_values(request, dict.fromkeys(assigned, "--set") | spellings))
    return request if given["model"] is None else with_model(request, given["model"])
