"""Recommenders that train through Megatron-Core on sharded tables.

This file imports nothing, so that the command line can read settings without loading torch.
"""
