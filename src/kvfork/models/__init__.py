"""What a model computes: as a spec for the tuned families, or through the adapter."""
