"""What a run prints and records: its progress, curves and scores, and its tables' counts."""
