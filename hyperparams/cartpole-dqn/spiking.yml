# python -m rl_zoo3.train --algo dqn --env CartPole-v1 -conf hyperparams/cartpole-dqn/spiking.yml
CartPole-v1:
  policy: sb3_stateful.SpikingDQNPolicy
  n_timesteps: 80000
  n_envs: 32
  normalize: true
  learning_rate: lin_0.001
  batch_size: 128
  learning_starts: 1000
  n_steps: 16
  train_freq: 1
  target_update_interval: 640
  exploration_fraction: 0.2
  exploration_final_eps: 0.04
  policy_kwargs:
    net_arch:
    - 64
    - 64
    encoder_kwargs:
      field_width: 0.15
      initial_charge: 0.5
    decoder_kwargs:
      beta: 0.9
    optimizer_kwargs:
      fused: true
