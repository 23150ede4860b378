"""Reads and writes the dumps of NVIDIA's DynamicEmb."""
