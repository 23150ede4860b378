"""Retrieval with an HSTU: which items does a user take next?

This file imports nothing, so that the command line can read `config` without loading torch.
"""
