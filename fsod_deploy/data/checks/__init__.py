"""From what a file says to checked samples, without copies."""
