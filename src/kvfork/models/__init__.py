"""What a model of a native family computes, as a spec."""
