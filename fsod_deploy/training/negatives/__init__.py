"""The classes that each training image counts for."""
