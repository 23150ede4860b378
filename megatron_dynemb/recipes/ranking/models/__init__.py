"""The two rankers, each with the collation of its microbatches."""
