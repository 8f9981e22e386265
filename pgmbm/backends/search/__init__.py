"""Compiled moves that change several units of one chain at once, on a model's `tables`."""
