# python -m sb3_stateful.zoo train --algo stateful_ppo --env popgym-RepeatPreviousEasy-v0 --gym-packages popgym -conf hyperparams/repeat-previous-easy-energy/sparser.yml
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
  learning_rate: lin_0.01
  policy_kwargs:
    enable_critic_lstm: false
    encoder: direct
    decoder: membrane
    decoder_kwargs:
      beta: 0.1
    core_kwargs:
      hidden_size: 32
      beta:
      - 0.0
      - 0.3
      surrogate: sigmoid
      surrogate_width: 0.25
  target_firing_rate: 0.1
