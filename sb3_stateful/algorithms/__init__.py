"""The algorithms. Each is its arguments and its loss, on an on-policy or an off-policy base."""
