"""How stored bytes become numbers: a file for each format, and products over any of them."""
