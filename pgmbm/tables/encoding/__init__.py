"""Between a user's own columns and the values of units: one column is one unit."""
