"""Anthropic's Messages API without HTTP, as another spelling of a chat request and its reply."""
