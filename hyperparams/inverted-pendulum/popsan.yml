# python -m rl_zoo3.train --algo ppo --env InvertedPendulum-v5 -conf hyperparams/inverted-pendulum/popsan.yml
InvertedPendulum-v5:
  policy: sb3_stateful.PopSANPolicy
  n_timesteps: 50000
  n_envs: 16
  normalize: true
  n_steps: 64
  batch_size: 256
  n_epochs: 5
  learning_rate: lin_0.001
  policy_kwargs:
    net_arch:
    - 64
    - 64
    log_std_init: -1
    optimizer_kwargs:
      eps: 1.0e-05
      fused: true
