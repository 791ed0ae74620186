# python -m sb3_stateful.zoo train --algo stateful_ppo --env PendulumNoVel-v1 -conf hyperparams/pendulum-novel-tuned/lru.yml
PendulumNoVel-v1:
  policy: sb3_stateful.RecurrentPolicy
  n_timesteps: 99200
  n_envs: 16
  normalize: true
  n_steps: 100
  batch_size: 320
  bptt_steps: 20
  refresh_states: true
  n_epochs: 10
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: lin_0.003
  use_sde: true
  sde_sample_freq: 4
  policy_kwargs:
    core_kwargs:
      hidden_size: 64
      r_min: 0.0
      r_max: 0.7
    net_arch:
    - 64
    activation_fn: relu
    ortho_init: false
    core: lru
