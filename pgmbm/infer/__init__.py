"""Queries on a model: exact where that is affordable, by sampling elsewhere."""
