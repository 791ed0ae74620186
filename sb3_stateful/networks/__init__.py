"""Actors, heads and critics, alone or as a team, built from ``policy_kwargs``."""
