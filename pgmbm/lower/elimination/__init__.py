"""Plans for exact inference: what is summed in which order, and what that will cost."""
