"""A study over its seeds: the numbers that its tables and its figures share."""
