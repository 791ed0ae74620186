"""Action masks: the distribution, reading and validating masks, and the wrapper."""
