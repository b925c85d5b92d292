"""Drives the scheduler and a model: the loop, and the jobs that it runs."""
