"""Finding and comparing answers, and the chances of a right one among k samples."""
