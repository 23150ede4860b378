"""Ranking: an HSTU or a DLRM predicts the labels of each row of a table of examples.

This file imports nothing, so that the command line can read `config` without loading torch.
"""
