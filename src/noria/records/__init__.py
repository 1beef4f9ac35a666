"""Reading the files of rows that people have, as they saved them."""
