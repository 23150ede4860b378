"""DLRM ranking: will a purchase be discounted? Pooled and single-id features, sharded five ways.

This file imports nothing, so that the command line can read `config` without loading torch.
"""
