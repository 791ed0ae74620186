"""What every algorithm is made of: the collector, the optimiser step, saving and ranks."""
