# python -m sb3_stateful.zoo train --algo stateful_dqn --env CartPoleNoVel-v1 -conf hyperparams/cartpole-novel-dqn/dqn.yml
CartPoleNoVel-v1:
  policy: sb3_stateful.RecurrentPolicy
  n_timesteps: 150000
  n_envs: 1
