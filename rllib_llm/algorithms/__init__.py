"""All that is RLlib: config, Algorithm, EnvRunner, Learner, RLModule and checkpoints."""
