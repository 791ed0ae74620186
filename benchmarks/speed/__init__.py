"""Speed against the peers. Run ``python -m benchmarks.speed``."""
