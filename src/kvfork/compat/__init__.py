"""Other libraries' interfaces, as thin layers on the public one."""
