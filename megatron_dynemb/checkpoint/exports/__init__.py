"""Exports for serving: their format, writing them from a job, and loading them in a server."""
