"""The OpenAI API without HTTP: bodies, their jobs and replies, for the server and batch jobs."""
