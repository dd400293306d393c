"""What stands on the public ports. Triton reads a whole request before any check, so the limits are kept here."""
