# python -m sb3_stateful.zoo train --algo stateful_ppo --env popgym-RepeatPreviousMedium-v0 --gym-packages popgym -conf hyperparams/repeat-previous-medium-spiking/adlif.yml
popgym-RepeatPreviousMedium-v0:
  policy: sb3_stateful.SpikingPolicy
  n_timesteps: 300000
  n_envs: 16
  normalize:
    norm_obs: false
  n_steps: 128
  batch_size: 512
  n_epochs: 6
  gamma: 0.0
  ent_coef: 0.005
  learning_rate: lin_0.005
  policy_kwargs:
    enable_critic_lstm: false
    encoder: direct
    decoder: membrane
    decoder_kwargs:
      beta: 0.1
    core_kwargs:
      hidden_size: 256
      beta:
      - 0.95
      - 0.99
      recurrent: false
      reset_mechanism: none
      adaptation: current
