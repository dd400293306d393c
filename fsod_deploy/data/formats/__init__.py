"""A record for each annotation format: how to recognise it and read it."""
