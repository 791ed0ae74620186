# python -m sb3_stateful.zoo train --algo stateful_ppo --env CartPoleNoVel-v1 -conf hyperparams/cartpole-novel-spiking/sparse.yml
CartPoleNoVel-v1:
  policy: sb3_stateful.SpikingPolicy
  n_timesteps: 200000
  n_envs: 64
  normalize: true
  n_steps: 32
  batch_size: 512
  n_epochs: 4
  gamma: 0.99
  learning_rate: lin_0.002
  firing_rate_coef: 0.3
