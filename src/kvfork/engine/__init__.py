"""Schedules steps, launches them, and calls jobs on events. Users' functions run beside it."""
