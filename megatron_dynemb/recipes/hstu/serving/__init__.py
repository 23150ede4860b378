"""Recommends from a finished run, in one process on the CPU, without Megatron or the log."""
