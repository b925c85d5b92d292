"""Several engines behind one client, each in a worker. docs/workers.md says what users see."""
