"""Files that hold models: our own, and those of other solvers."""
