"""What every recipe shares: settings, Megatron's set-up, the loop and the run's folder.

`recipe.py` says what a model must provide. This file imports nothing, so that the command line can
read `settings` without loading torch.
"""
