"""Sweeps for `capture`, of a trainable whose scores are known in advance."""

from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from rllib_llm import CuratedReporter

SEED_LUCK = (0.0, 0.02, -0.01)


class Climber(tune.Trainable):
    """Its height stands for its weights."""

    def setup(self, config):
        self.height = 0.0

    def reset_config(self, new_config):
        self.height = 0.0
        return True

    def step(self):
        pace, seed = self.config["pace"], self.config.get("seed", 0)
        if pace == 0:
            raise ValueError("no pace")
        self.height += pace
        luck = SEED_LUCK[seed] * pace + 2.0 * ((pace, seed) == (0.75, 2))
        late = {"late": 7} if self.iteration else {}
        return {"altitude": self.height + luck, "scratch": self.logdir, **late}

    def save_checkpoint(self, folder):
        Path(folder, "height").write_text(str(self.height))

    def load_checkpoint(self, folder):
        self.height = float(Path(folder, "height").read_text())


def _fit(folder, space, stop, callbacks, **options):
    tune.Tuner(
        Climber,
        param_space=space,
        tune_config=tune.TuneConfig(metric="altitude", mode="max", reuse_actors=True, **options),
        run_config=tune.RunConfig(
            name="climb", storage_path=str(folder), stop=stop, callbacks=callbacks
        ),
    ).fit()


def seeds(folder):
    space = {"pace": tune.grid_search([0.1, 0.75, 1.1]), "seed": tune.grid_search([0, 1, 2])}
    _fit(folder, space, {"training_iteration": 2}, [CuratedReporter()], max_concurrent_trials=1)


def asha(folder):
    scheduler = ASHAScheduler(max_t=4, grace_period=2, reduction_factor=2)
    space = {"pace": tune.grid_search([2, 1, 3])}
    _fit(folder, space, None, [CuratedReporter()], scheduler=scheduler, max_concurrent_trials=1)


def asha_restored(folder):
    tune.Tuner.restore(str(folder.with_name("asha") / "climb"), Climber).fit()


def pbt(folder):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        quantile_fraction=0.5,
        synch=True,
        custom_explore_fn=lambda config: config | {"pace": config["pace"] * 2, "boots": "new"},
    )
    space = {"pace": tune.grid_search([3, 1]), "boots": "old"}
    _fit(folder, space, {"training_iteration": 3}, [CuratedReporter()], scheduler=scheduler)
