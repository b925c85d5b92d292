"""Runs the scheduler's steps on nothing: how much cache some traffic needs, without a model."""

from kvfork.planner.api import plan

__all__ = ["plan"]
