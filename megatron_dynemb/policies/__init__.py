"""What decides which keys a table keeps, and what replicas and column-wise parts need."""
