"""Names runs by the settings in which they differ."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence

from rllib_llm.reporting.curation import short_label
from rllib_llm.reporting.formats import MISSING
from rllib_llm.reporting.logs.run import Run
from rllib_llm.reporting.profile import Column
from rllib_llm.reporting.settings import identity, is_placeholder, settings_of, short_texts
from rllib_llm.reporting.text import abridged, plain

SEED = "seed"
_KEYS_IN_A_NAME = 3
_ID_LENGTH = 28


class Naming:
    """The settings that vary among some runs, and short names for the runs."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._chosen = {run: settings_of(run.trial.chosen if run.trial else {}) for run in runs}
        self.values = {run: self._chosen[run] | settings_of(run.config) for run in runs}
        algorithms = {run: run.sweep and run.sweep.algorithm for run in runs}
        if all(algorithms.values()):
            self.values = {run: {"algorithm": algorithms[run], **self.values[run]} for run in runs}
        known = [run for run in runs if self.values[run]]
        searched = [key for run in known for key in self._searched(run)]
        others = [key for run in known for key in self.values[run]]
        self.keys = [
            key
            for key in dict.fromkeys([*searched, *others])
            if self._varies(key, known) and not self._is_noise(key)
        ]
        self.keys.sort(key=lambda key: key == SEED)
        self._texts = {key: self._texts_of(key, known) for key in self.keys}
        self.ids = self._ids()

    def identity(self, run: Run, key: str) -> Hashable:
        chosen = self._chosen[run].get(key)
        return identity(chosen if is_placeholder(chosen) else self.values[run].get(key))

    def text(self, run: Run, key: str) -> str:
        return self._texts[key].get(run, MISSING)

    def describe(self, run: Run, keys: Sequence[str]) -> str:
        shown = keys if self.values[run] else ()
        return ", ".join(f"{short_key(key)}={self.text(run, key)}" for key in shown)

    def name(self, run: Run) -> str:
        """Under PBT the last settings are not those that the run had all along."""
        is_telling = len(self.keys) <= _KEYS_IN_A_NAME and not run.shares_weights
        settings = self.describe(run, self.keys) if is_telling else ""
        return f"{self.ids[run]} ({settings})" if settings else self.ids[run]

    def labels(self, groups: Sequence[Sequence[Run]]) -> list[str]:
        """One for each group of runs that differ only in their seed."""
        keys = [key for key in self.keys if key != SEED]
        firsts = [group[0] for group in groups]
        if len(keys) <= _KEYS_IN_A_NAME:
            texts = [self.describe(run, keys) or "all runs" for run in firsts]
        elif all(len(group) == 1 for group in groups):
            texts = [self.ids[run] for run in firsts]
        else:
            texts = self._by_folder(firsts, keys)
        return [
            self.ids[run] if run.shares_weights or not self.values[run] else text
            for run, text in zip(firsts, texts, strict=True)
        ]

    def _by_folder(self, runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
        """Each run's experiment, and only the settings that tell it from the others there."""
        folders, texts = _folder_names(runs), {}
        for folder in set(folders.values()):
            own = [run for run in runs if folders[run] == folder]
            needed = self._enough_to_tell_apart(own, keys)
            for run in own:
                parts = [folder, self.describe(run, needed)]
                if len(own) == len(runs) > 1:
                    parts = [parts[1], "…" if needed != keys else ""]
                texts[run] = ", ".join(filter(None, parts))
        return [texts[run] for run in runs]

    def _searched(self, run: Run) -> list[str]:
        return [*self._chosen[run], *(run.sweep.mutated_keys if run.sweep else ())]

    def _varies(self, key: str, runs: Sequence[Run]) -> bool:
        is_mutated = any(run.shares_weights and key in self._searched(run) for run in runs)
        return len(runs) > 1 and (is_mutated or len({self.identity(r, key) for r in runs}) > 1)

    def _is_noise(self, key: str) -> bool:
        """What differs within a sweep that did not choose it is a folder, an id or derived."""
        for sweep in {run.sweep for run in self._runs if self._chosen[run]}:
            runs = [run for run in self._runs if run.sweep is sweep and self._chosen[run]]
            if self._varies(key, runs) and not any(key in self._searched(run) for run in runs):
                return key != SEED
        return False

    def _texts_of(self, key: str, runs: Sequence[Run]) -> dict[Run, str]:
        values = [self.values[run].get(key) for run in runs]
        texts = short_texts(values, [self.identity(run, key) for run in runs])
        return dict(zip(runs, texts, strict=True))

    def _enough_to_tell_apart(self, runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
        def kinds(keys: Sequence[str]) -> int:
            return len({tuple(self.identity(run, key) for key in keys) for run in runs})

        needed: list[str] = []
        for key in keys:
            if kinds([*needed, key]) > kinds(needed):
                needed.append(key)
        return needed

    def _ids(self) -> dict[Run, str]:
        sweeps = Counter(run.sweep for run in self._runs)
        ids, taken = {}, Counter[str]()
        for run, name in _folder_names(self._runs).items():
            if run.sweep and run.trial and len(sweeps) == 1 and len(self._runs) > 1:
                name = f"trial {run.trial.number}"
            elif run.sweep and run.trial and len(run.sweep.trials) > 1:
                name += f"/{run.trial.number}"
            taken[name] += 1
            ids[run] = name if taken[name] == 1 else f"{name} ({taken[name]})"
        return ids


def _folder_names(runs: Sequence[Run]) -> dict[Run, str]:
    """The name of each run's experiment. Namesakes also get the folder in which they differ."""
    paths = {run.sweep: run.folder.parent for run in runs if run.sweep and run.folder}
    names = {}
    for run in runs:
        name = run.sweep.name if run.sweep else run.name
        namesakes = [path for path in paths.values() if path.name == name]
        if run.sweep in paths and len(namesakes) > 1:
            shared = os.path.commonpath(namesakes)
            name = "/".join([*paths[run.sweep].relative_to(shared).parts[:-1], name])
        names[run] = abridged(name, _ID_LENGTH)
    return names


def short_key(key: str) -> str:
    return plain(short_label(Column(key, key), 28).label)
