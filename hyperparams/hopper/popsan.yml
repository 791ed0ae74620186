# python -m rl_zoo3.train --algo ppo --env Hopper-v5 -conf hyperparams/hopper/popsan.yml
Hopper-v5:
  policy: sb3_stateful.PopSANPolicy
  n_timesteps: 400000
  n_envs: 2
  normalize: true
  n_steps: 1024
  policy_kwargs:
    net_arch:
    - 64
    - 64
    encoder_kwargs:
      field_width: 0.15
      initial_charge: 0.5
    optimizer_kwargs:
      eps: 1.0e-05
      fused: true
