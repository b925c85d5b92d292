"""The caller's side of the engine, which all front ends have in common."""
