"""Training a second look, and deciding whether a run takes it."""
