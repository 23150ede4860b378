"""Tables in Megatron's checkpoints: streamed beside them, or as its sharded objects."""
