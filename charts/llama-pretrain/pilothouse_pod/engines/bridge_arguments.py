"""A run_script.py command line in which the user's overrides win.

The script applies its preset, then the overrides, then the flags, so a flag of ours would undo an override silently.
"""

from collections.abc import Mapping, Sequence

from pilothouse_pod.engines.overrides import assignments, hydra_word


class Arguments:
    def __init__(self, overrides: Sequence[str]) -> None:
        self._user = tuple(overrides)
        self.given = assignments(overrides)
        self._flags: list[str] = []
        self._settings: dict[str, object] = {}

    def flag(self, name: str, *values: object) -> None:
        self._flags += [name, *map(str, values)]

    def flag_for(self, key: str, name: str, value: object) -> None:
        """A flag that does the same as the override `key`, and so takes its value if the user gave one."""
        self.flag(name, self.given[key].strip("'\"") if key in self.given else value)

    def set(self, settings: Mapping[str, object]) -> None:
        """Overrides of ours. The user's own replace them."""
        self._settings.update(settings)

    def flag_or_set(self, name: str, value: object, effects: Mapping[str, object]) -> None:
        """A flag with several effects. If the user overrides any of them, the others are spelt out instead."""
        if self.given.keys() & effects.keys():
            self.set(effects)
        else:
            self.flag(name, value)

    def words(self) -> tuple[str, ...]:
        ours = (hydra_word(key, value) for key, value in self._settings.items() if key not in self.given)
        return (*self._flags, *ours, *self._user)
