"""A Megatron-Bridge command line in which the user's overrides win, and what its final configuration must hold.

run_script.py applies its preset, then the overrides, then the flags, so a flag of ours would undo an override silently.
library.py has no such flags, and gets their effects as overrides. `by` names the setting under `training` that a word
comes from. If the user gave that setting and the final configuration lacks the word, the run stops.
"""

from collections.abc import Mapping, Sequence

from pilothouse_pod.engines.command import Expectation
from pilothouse_pod.spec.overrides import assignments, hydra_word
from pilothouse_pod.spec.run import Run

_SENT_ON_REQUEST = ("mode", "checkpoint.", "data.", "validation.")
_LENGTHS = ("dataset.seq_length", "dataset.sequence_length")  # which `resolve()` reads


class Arguments:
    def __init__(self, overrides: Sequence[str], run: Run) -> None:
        self.scripted = run.config_source == "script"
        self.given = assignments(overrides)
        # Words for our entry to apply once the configuration is built, in sections that Hydra is never shown.
        sections: tuple[str, ...] = ("peft.", "dataset.")
        if run.resilience.straggler_report_s:
            sections += ("nvrx_straggler.",)
        self._hidden = {key for key in self.given if key.startswith(sections)} - set(_LENGTHS)
        self.late = {key: f"{key}={value}" for key, value in self.given.items() if key in self._hidden}
        self._user = tuple(overrides)
        self._asked, self._overridden = run.asked, run.overridden
        self._flags: list[str] = []
        self._settings: dict[str, str] = {}
        self._expected: dict[str, tuple[str, str]] = {}  # key -> its word and `by`

    def flag(self, name: str, *values: object) -> None:
        """A flag that run_script.py and our library.py both take."""
        self._flags += [name, *map(str, values)]

    def flag_expecting(self, key: str, name: str, value: object, by: str) -> None:
        """Like `flag`, and the final configuration must have `key` set to the value."""
        self.flag(name, value)
        self._expect({key: value}, by)

    def flag_with(self, effects: Mapping[str, object], name: str, *values: object, by: str = "") -> None:
        """A flag that only run_script.py takes. The final configuration is checked for the first of its effects."""
        if self.scripted:
            self.flag(name, *values)
        else:
            self._settings |= _words(effects)
        self._expect(_first_effect(effects), by)

    def flag_for(self, key: str, name: str, value: object, by: str = "") -> None:
        """A flag that does the same as the override `key`, and so takes its value if the user gave one."""
        if key in self.given:
            text = self.given[key].strip("'\"")
            value = int(text) if text.removeprefix("-").isdecimal() else text
        self.flag_with({key: value}, name, value, by=by)

    def flag_or_set(self, name: str, value: object, effects: Mapping[str, object], by: str = "") -> None:
        """A flag with several effects. If the user overrides any of them, the others are spelt out instead."""
        if self.given.keys() & effects.keys():
            self._settings |= _words(effects)
            self._expect(_first_effect(effects), by)
        else:
            self.flag_with(effects, name, value, by=by)

    def set(self, settings: Mapping[str, object], by: str = "") -> None:
        """Overrides of ours. The user's own replace them."""
        self._settings |= _words(settings)
        self._expect(settings, by)

    def set_like(self, key: str, value: object, others: Sequence[str], by: str) -> None:
        """`others` get what the user's override gives `key`, or else `value`."""
        text = self.given.get(key) or hydra_word(key, value).partition("=")[2]
        for each in (key, *others):
            self._settings[each] = f"{each}={text}"
            self._expected[each] = (self._settings[each], by)

    def set_late(self, settings: Mapping[str, object]) -> None:
        """Overrides that entry.py applies afterwards, because the script would undo them or lacks their section."""
        self.late |= {
            key: f"{key}={self.given[key]}" if key in self.given else word for key, word in _words(settings).items()
        }

    def words(self) -> tuple[str, ...]:
        user = self._user if self.scripted else self._not_resolved()
        user = tuple(word for word in user if not self._hidden & assignments([word]).keys())
        given = assignments(user)
        return (*self._flags, *(word for key, word in self._settings.items() if key not in given), *user)

    def expectations(self) -> tuple[Expectation, ...]:
        words = (word for word in self._not_resolved() if "=" in word and not word.startswith("-"))
        user = {next(iter(assignments([word]))): Expectation(word, "workload.arguments") for word in words}
        ours = {
            key: Expectation(word, f"training.{by}" if by in self._asked or by.startswith(_SENT_ON_REQUEST) else "")
            for key, (word, by) in self._expected.items()
        }
        return tuple((ours | user).values())

    def _expect(self, settings: Mapping[str, object], by: str) -> None:
        self._expected |= {key: (word, by) for key, word in _words(settings).items()}

    def _not_resolved(self) -> tuple[str, ...]:
        """The user's words, less those that `resolve()` has read and that we now send in the trainer's own form."""
        sent = {by for _, by in self._expected.values()}
        read = {key for key, setting in self._overridden.items() if setting in sent}
        return tuple(word for word in self._user if not read & assignments([word]).keys())


def _first_effect(effects: Mapping[str, object]) -> dict[str, object]:
    key = next(iter(effects))
    return {key: effects[key]}


def _words(settings: Mapping[str, object]) -> dict[str, str]:
    return {key: hydra_word(key, value) for key, value in settings.items()}
