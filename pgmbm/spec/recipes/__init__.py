"""From a user's table to a spec, with nothing to tune. See docs/fit.md."""
