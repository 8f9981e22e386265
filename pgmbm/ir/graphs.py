"""Models as networkx and igraph graphs."""
