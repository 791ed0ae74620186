"""Whatever a user hands in as an env, as one batched env: its masks, its agents and its normalisation."""
