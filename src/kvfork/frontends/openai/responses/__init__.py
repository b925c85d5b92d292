"""The Responses API: its body, its input items and its reply."""
