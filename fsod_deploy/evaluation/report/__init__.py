"""The HTML report: one file that holds its own images, and no script."""
