"""What the chart hands to `resolve()`, and the draft of the run that its steps work on."""

import dataclasses
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

from pilothouse_pod.spec.run import Origin, Run
from pilothouse_pod.spec.settings import SETTINGS, Derived

ALLOCATION_FILE = "allocation.json"  # in the release's `NAME-run` ConfigMap


@dataclass(frozen=True, kw_only=True)
class Known:
    """What only the run's folders can tell."""

    settings: dict[str, str] | None = None  # flat, of the checkpoint that it goes on from. None if it starts at step 1
    is_foreign: bool = False  # that checkpoint is another run's
    origin: Origin | None = None
    sequences: int = 0  # into which its conversations were packed


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """What the chart has decided because Kubernetes needs it, and the values that it has left alone.

    `run` has the platform, the model and preset, the nodes, the stages, the network, the folders and the deadlines.
    """

    run: Run
    settings: dict[str, Any] = field(default_factory=dict)  # under `training`: text, true or false, or a list of text
    checks: dict[str, Any] = field(default_factory=dict)
    resilience: dict[str, Any] = field(default_factory=dict)  # durations are in seconds here, and in `probe`
    probe: dict[str, Any] = field(default_factory=dict)
    mounts: tuple[str, ...] = ()
    working_folder: str = ""  # only for a run on the user's own machine
    own_launcher: bool = False
    plugin: str = ""  # the text of training.plugin, unless it holds a credential
    estimating: bool = False  # for `plan`, which also estimates a run that no engine can build
    buildable: bool = True
    imports: bool = False  # the run starts from imported weights, whichever release imports them
    nemo_release: str = ""  # such as 26.06, if the image is NVIDIA's
    preset_gone_in: str = ""  # the first release without the preset
    family: dict[str, Any] = field(default_factory=dict)  # the row of data/families.yaml for training.modelConfig
    pass_mark: float = 0.0  # the platform's, for the probe
    has_rdma: bool = True
    derives: bool = False  # the default rate and epochs follow from the model and the task
    derives_batch: bool = False  # and so does the batch, which the chart has therefore not checked
    fixed: dict[str, str] = field(default_factory=dict)  # what `helm upgrade` cannot change, or a digest of each
    phase_entry: str = ""  # a digest of its entry in `phases`
    known: Known = Known()  # as the command found it. A pod replaces it


@dataclass
class Draft:
    allocation: Allocation
    run: Run
    given: dict[str, Any] = field(default_factory=dict)  # the settings that a value or an override gave, by their type

    @property
    def known(self) -> Known:
        return self.allocation.known

    def get(self, key: str) -> Any:
        """The user's value, else the table's default, else None."""
        default = SETTINGS[key].default
        return self.given.get(key, None if isinstance(default, Derived) else default)

    def set(self, **fields: Any) -> None:
        self.run = dataclasses.replace(self.run, **fields)

    def set_in(self, part: str, **fields: Any) -> None:
        self.set(**{part: dataclasses.replace(getattr(self.run, part), **fields)})

    def explain(self, key: str, source: str) -> None:
        self.set(sources={**self.run.sources, key: source})

    def refuse(self, message: str) -> None:
        self.set(refusals=(*self.run.refusals, message))

    def notice(self, message: str) -> None:
        self.set(notices=(*self.run.notices, message))

    def problem(self, rule: str, message: str) -> None:
        """A refusal that checks.layout=false turns off, and that `plan` reports beside its estimate."""
        self.set(problems=(*self.run.problems, message), problem_rules=(*self.run.problem_rules, rule))

    def absolute(self, path: str) -> str:
        """On the user's own machine, a relative path starts from where they ran the command."""
        here = self.allocation.working_folder
        if path and here and not re.match("/|[a-z0-9]+://", path):
            return posixpath.normpath(f"{here}/{path}")
        return path
