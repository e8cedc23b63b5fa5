"""Deciding whether a job may start, and at which level."""
