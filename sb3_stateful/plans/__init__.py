"""Compiled plans: the calls that the torch modules make on the CPU, recorded once and replayed without torch."""
