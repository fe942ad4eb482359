# A stock algorithm goes through the same runner. A random policy scores about 22.
impala-cartpole:
  run: IMPALA
  env: CartPole-v1
  stop: {num_env_steps_sampled_lifetime: 60000}
  pass_criteria:
    env_runners/episode_return_mean: {min: 80, last: 3}
  checkpoint: {at_end: false}
  config:
    num_env_runners: 1
    num_envs_per_env_runner: 8
    num_learners: 0
    min_time_s_per_iteration: 2
    train_batch_size_per_learner: 400
    lr: 1e-3
    vf_loss_coeff: 0.05
    entropy_coeff: 0.0
    seed: 0
