"""Where weights come from, one file a source, and the checks on them."""
