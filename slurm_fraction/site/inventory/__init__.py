"""What a site has: its nodes and GPUs, and the types, shards and modes that they are to get."""
