# python -m sb3_stateful.zoo train --algo stateful_ppo --env CartPoleNoVel-v1 -conf hyperparams/cartpole-novel/lstm.yml
CartPoleNoVel-v1:
  policy: sb3_stateful.RecurrentPolicy
  n_timesteps: 100000
  n_envs: 8
  normalize: true
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_0.001
  clip_range: lin_0.2
  policy_kwargs:
    lstm_hidden_size: 64
    net_arch:
    - 64
    activation_fn: relu
    ortho_init: false
