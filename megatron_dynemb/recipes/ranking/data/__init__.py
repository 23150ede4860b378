"""Reads a table of examples into arrays in time order, with the history of each user."""
