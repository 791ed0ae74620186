# python -m sb3_stateful.zoo train --algo stateful_ppo --env popgym-RepeatPreviousEasy-v0 --gym-packages popgym -conf hyperparams/repeat-previous-easy/lstm-bptt-4.yml
popgym-RepeatPreviousEasy-v0:
  policy: sb3_stateful.RecurrentPolicy
  n_timesteps: 80000
  n_envs: 32
  normalize:
    norm_obs: false
  n_steps: 32
  batch_size: 256
  n_epochs: 4
  gamma: 0.5
  gae_lambda: 0.5
  learning_rate: lin_0.005
  policy_kwargs:
    core_kwargs:
      hidden_size: 64
    net_arch:
    - 64
    activation_fn: relu
    enable_critic_lstm: false
    core: lstm
  bptt_steps: 4
  refresh_states: false
