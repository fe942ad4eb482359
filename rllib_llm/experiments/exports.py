"""Hands one experiment's export to those that `start_from` it."""

from collections.abc import Sequence

from ray.tune.experiment import Trial

from rllib_llm.checkpoint.model_folder import MODEL_FOLDER, has_model
from rllib_llm.errors import ConfigError
from rllib_llm.experiments.folders import experiment_folder
from rllib_llm.experiments.launch import ONLY_TRIAL
from rllib_llm.experiments.prepared import Prepared, prepare
from rllib_llm.experiments.spec import NamedExperiment
from rllib_llm.experiments.stages import with_export
from rllib_llm.reporting.tune_internals import folder_of
from rllib_llm.storage import Folder, is_uri


class Exports:
    """The models that one command's experiments have left so far."""

    def __init__(self, every: Sequence[Prepared], output: str):
        """Refuses, before anything runs, a source that would leave no one model to load."""
        self._output = output
        self._models: dict[tuple[object, str | None], Folder] = {}
        wanted = {(each.experiment.file, each.experiment.spec.start_from) for each in every}
        for source in (each for each in every if _key(each.experiment) in wanted):
            about = f"start_from names {source.experiment.name!r}"
            if not source.is_ours or source.is_sweep:
                raise ConfigError(f"{about}, which is not one trial on a language model.")
            if not source.variants[0].export_at_end:
                raise ConfigError(f"{about}, which exports no model. Remove its export_at_end.")
            if is_uri(output):
                raise ConfigError(
                    f"{about}, whose model must be in a folder. Give another --output."
                )

    def given_its_model(self, prepared: Prepared) -> Prepared:
        experiment, name = prepared.experiment, prepared.experiment.spec.start_from
        if name is None:
            return prepared
        model = self._models.get((experiment.file, name))
        if model is None or not has_model(model):
            raise ConfigError(f"{experiment.name!r} starts from {name!r}, which has left no model.")
        return prepare(with_export(experiment, model.path))

    def add(self, prepared: Prepared, trials: Sequence[Trial]) -> None:
        """No trials ran if a resume found the run complete."""
        if any(trial.status == Trial.ERROR for trial in trials):
            return
        if trials:
            trial = folder_of(trials[0])
        else:
            trial = experiment_folder(self._output, prepared.experiment, resume=True) / ONLY_TRIAL
        self._models[_key(prepared.experiment)] = trial / MODEL_FOLDER


def _key(experiment: NamedExperiment) -> tuple[object, str | None]:
    return experiment.file, experiment.name
