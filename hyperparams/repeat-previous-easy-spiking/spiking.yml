# python -m sb3_stateful.zoo train --algo stateful_ppo --env popgym-RepeatPreviousEasy-v0 --gym-packages popgym -conf hyperparams/repeat-previous-easy-spiking/spiking.yml
popgym-RepeatPreviousEasy-v0:
  policy: sb3_stateful.SpikingPolicy
  n_timesteps: 150000
  n_envs: 16
  n_steps: 64
  batch_size: 256
  n_epochs: 6
  gamma: 0.98
  gae_lambda: 0.9
  learning_rate: lin_0.002
