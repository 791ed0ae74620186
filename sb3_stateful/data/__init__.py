"""Experience: the rollout, cut into dense chunks, and the replay, drawn in windows."""
