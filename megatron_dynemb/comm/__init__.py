"""Groups of ranks and the collectives between them. Nothing here knows what a table holds."""
