"""A training step, with a file for each phase. docs/architecture.md follows one through them.

forward    lookup.py, then fetch.py; or owner_pooling.py, with bag_routing.py and owned_parts.py
           prefetch.py starts the same ahead of time
backward   `Lookup.accumulate`, which sends nothing
finalize   grad_sync.py, with grad_buckets.py and bag_grads.py
step       grad_norm.py, then update.py
"""
