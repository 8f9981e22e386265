"""Declarative specs: read, checked, and turned into the calls that a Python user makes."""
