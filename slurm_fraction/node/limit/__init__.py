"""Holding each fraction to its memory: caps, bursting and the watchdog."""
