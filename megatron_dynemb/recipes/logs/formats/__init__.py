"""Opens a file, whatever its format, as batches of cells for each role."""
