"""Runs jobs: schedule, run the model, hand each job what was drawn. One thread does it all."""
