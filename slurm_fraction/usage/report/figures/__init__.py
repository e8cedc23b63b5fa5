"""A run's figures, their sums, and the advice that follows from them."""
