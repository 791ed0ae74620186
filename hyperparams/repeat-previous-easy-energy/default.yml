# python -m sb3_stateful.zoo train --algo stateful_ppo --env popgym-RepeatPreviousEasy-v0 --gym-packages popgym -conf hyperparams/repeat-previous-easy-energy/default.yml
popgym-RepeatPreviousEasy-v0:
  policy: sb3_stateful.SpikingPolicy
  n_timesteps: 300000
  n_envs: 16
  normalize:
    norm_obs: false
  n_steps: 64
  batch_size: 256
  n_epochs: 6
  gamma: 0.0
  ent_coef: 0.03
  learning_rate: lin_0.002
  policy_kwargs:
    enable_critic_lstm: false
