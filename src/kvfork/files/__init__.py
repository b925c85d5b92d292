"""Reading tables of rows, and replacing a file all at once."""
