"""The hypergraph IR: units, factors, the model, and what reads or checks them."""
