"""Records: reading and writing them, and making them from shapes or box annotations."""
