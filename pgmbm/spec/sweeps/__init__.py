"""A spec with a grid: its cells, the folder that keeps them, its table and its figures."""
