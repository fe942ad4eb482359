"""`start_from`: an experiment trains on the model that an earlier one in its file exports."""

from collections.abc import Sequence
from dataclasses import replace

from rllib_llm.errors import ConfigError, did_you_mean
from rllib_llm.experiments.spec import NamedExperiment

_IN_THE_EXPORT = ("model_id", "model_revision", "chat_template")


def with_model_of_source(
    experiment: NamedExperiment, earlier: Sequence[NamedExperiment]
) -> NamedExperiment:
    """Until the export exists, it is checked on the model that its source starts from."""
    spec, sources = experiment.spec, {each.name: each for each in earlier}
    if spec.start_from is None:
        return experiment
    if spec.start_from not in sources:
        raise ConfigError(
            f"start_from is {spec.start_from!r}, but no experiment above {experiment.name!r} has "
            f"that name.{did_you_mean(spec.start_from, sources)}"
        )
    for key in {"model_id", "model_revision"} & spec.config.keys() - experiment.overridden:
        raise ConfigError(f"start_from gives {experiment.name!r} its model. Remove its {key}.")
    source = sources[spec.start_from].spec.config
    config = {key: source[key] for key in _IN_THE_EXPORT if key in source} | spec.config
    return replace(experiment, spec=replace(spec, config=config))


def with_export(experiment: NamedExperiment, folder: str) -> NamedExperiment:
    config = {key: v for key, v in experiment.spec.config.items() if key != "model_revision"}
    return replace(experiment, spec=replace(experiment.spec, config=config | {"model_id": folder}))
