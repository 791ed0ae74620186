"""PPO over dense chunks of a rollout."""
