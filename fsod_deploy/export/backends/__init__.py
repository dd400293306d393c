"""A record for each value of `--format`."""
