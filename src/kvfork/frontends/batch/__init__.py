"""The jobs behind `kvfork batch`. See docs/batch.md."""
