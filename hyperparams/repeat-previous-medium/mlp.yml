# python -m sb3_stateful.zoo train --algo stateful_ppo --env popgym-RepeatPreviousMedium-v0 --gym-packages popgym -conf hyperparams/repeat-previous-medium/mlp.yml
popgym-RepeatPreviousMedium-v0:
  policy: sb3_stateful.RecurrentPolicy
  n_timesteps: 200000
  n_envs: 32
  normalize:
    norm_obs: false
  n_steps: 128
  batch_size: 512
  n_epochs: 4
  gamma: 0.0
  learning_rate: lin_0.005
  policy_kwargs:
    core_kwargs:
      hidden_size: 64
    net_arch: []
    enable_critic_lstm: false
    core: mlp
