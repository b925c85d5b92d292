"""The OpenAI-compatible server behind `kvfork serve`. See docs/server.md."""
