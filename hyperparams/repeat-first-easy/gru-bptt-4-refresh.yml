# python -m sb3_stateful.zoo train --algo stateful_ppo --env popgym-RepeatFirstEasy-v0 --gym-packages popgym -conf hyperparams/repeat-first-easy/gru-bptt-4-refresh.yml
popgym-RepeatFirstEasy-v0:
  policy: sb3_stateful.RecurrentPolicy
  n_timesteps: 200000
  n_envs: 32
  normalize:
    norm_obs: false
  n_steps: 64
  batch_size: 512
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
    core: gru
  bptt_steps: 4
  refresh_states: true
