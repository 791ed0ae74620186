# python -m sb3_stateful.zoo train --algo stateful_dqn --env popgym-RepeatPreviousEasy-v0 --gym-packages popgym -conf hyperparams/repeat-previous-easy-dqn/dqn.yml
popgym-RepeatPreviousEasy-v0:
  policy: sb3_stateful.RecurrentPolicy
  n_timesteps: 100000
  n_envs: 1
