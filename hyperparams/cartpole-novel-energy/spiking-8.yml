# python -m sb3_stateful.zoo train --algo stateful_ppo --env CartPoleNoVel-v1 -conf hyperparams/cartpole-novel-energy/spiking-8.yml
CartPoleNoVel-v1:
  policy: sb3_stateful.SpikingPolicy
  n_timesteps: 300000
  n_envs: 16
  normalize:
    norm_obs: false
  n_steps: 64
  batch_size: 256
  n_epochs: 6
  gamma: 0.98
  gae_lambda: 0.9
  ent_coef: 0.005
  learning_rate: lin_0.004
  policy_kwargs:
    normalize_observations: true
    encoder: direct
    decoder: membrane
    core_kwargs:
      hidden_size: 8
  target_firing_rate: 0.3
