"""Reading tables of rows, writing pages, and replacing a file all at once."""
