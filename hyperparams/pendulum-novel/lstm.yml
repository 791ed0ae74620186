# python -m sb3_stateful.zoo train --algo stateful_ppo --env PendulumNoVel-v1 -conf hyperparams/pendulum-novel/lstm.yml
PendulumNoVel-v1:
  policy: sb3_stateful.RecurrentPolicy
  n_timesteps: 100000
  n_envs: 4
  normalize: true
  n_steps: 1024
  batch_size: 128
  n_epochs: 10
  gamma: 0.9
  gae_lambda: 0.95
  learning_rate: 0.001
  use_sde: true
  sde_sample_freq: 4
  policy_kwargs:
    lstm_hidden_size: 64
    net_arch:
    - 64
    activation_fn: relu
    ortho_init: false
