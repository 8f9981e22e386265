"""Model -> plan: colouring, layout, elimination order and cost. No weights are read."""
