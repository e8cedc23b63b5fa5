"""Trying the policies on a recorded or a generated workload."""
