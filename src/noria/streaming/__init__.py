"""Moving bytes: from the files, through the ring, to the products."""
