"""Models that sample in one call, and the attention that trains them."""
