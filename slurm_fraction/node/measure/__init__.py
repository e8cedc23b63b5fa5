"""Measuring what fractions and whole-GPU jobs use, and acting on a fraction that uses nothing."""
