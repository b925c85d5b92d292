"""The server, batch jobs and the command, on top of `client/`."""
