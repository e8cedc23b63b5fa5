"""Which GPUs a run held, and what it is billed for them."""
