"""The policies that users hand to an algorithm."""
