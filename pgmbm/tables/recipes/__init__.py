"""From the shape of a table to a way of learning it, with nothing to tune. See docs/fit.md."""
