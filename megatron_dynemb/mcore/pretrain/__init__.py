"""Tables in the training loop of `megatron.training`. `mcore.pretrain` is in loop.py."""
