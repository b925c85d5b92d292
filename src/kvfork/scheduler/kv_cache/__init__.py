"""Which blocks hold whose cache. Each kind of layer has a file of its own."""
