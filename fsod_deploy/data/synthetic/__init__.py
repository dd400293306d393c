"""Images that are drawn on the spot."""
