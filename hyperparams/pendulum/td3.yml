# python -m rl_zoo3.train --algo td3 --env Pendulum-v1 -conf hyperparams/pendulum/td3.yml
Pendulum-v1:
  policy: sb3_stateful.PopSANTD3Policy
  n_timesteps: 12000
  n_envs: 4
  gamma: 0.98
  tau: 0.02
  learning_rate: 0.001
  learning_starts: 1000
  batch_size: 128
  policy_kwargs:
    net_arch:
      pi:
      - 64
      - 64
      qf:
      - 128
      - 128
    encoder_kwargs:
      input_range: space
    optimizer_kwargs:
      fused: true
