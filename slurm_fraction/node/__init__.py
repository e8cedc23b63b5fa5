"""What runs on a GPU node: the agent and the hooks that call it."""
