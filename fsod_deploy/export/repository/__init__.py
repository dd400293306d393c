"""Writing a Triton model repository, and changing its versions."""
