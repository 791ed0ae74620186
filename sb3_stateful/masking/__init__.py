"""Action masks: their layouts, and the distribution that obeys them."""
