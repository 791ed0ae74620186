# python -m sb3_stateful.zoo train --algo stateful_ppo --env popgym-RepeatFirstEasy-v0 --gym-packages popgym -conf hyperparams/repeat-first-easy-spiking/alif.yml
popgym-RepeatFirstEasy-v0:
  policy: sb3_stateful.SpikingPolicy
  n_timesteps: 100000
  n_envs: 16
  normalize:
    norm_obs: false
  n_steps: 64
  batch_size: 256
  n_epochs: 6
  gamma: 0.0
  ent_coef: 0.005
  learning_rate: lin_0.004
  policy_kwargs:
    enable_critic_lstm: false
    encoder: direct
    decoder: membrane
    core_kwargs:
      hidden_size: 64
      adaptation: threshold
