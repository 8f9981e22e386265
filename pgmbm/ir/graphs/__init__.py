"""Models to and from networkx and igraph."""
