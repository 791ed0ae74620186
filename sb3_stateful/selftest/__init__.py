"""``python -m sb3_stateful.selftest``: checks and times every route on this machine."""
