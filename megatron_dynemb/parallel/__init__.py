"""Tables across ranks: placement, the working set, and the exchange of keys, rows and gradients."""
