"""Adapters to other libraries. Each imports its library; none is imported by default."""
