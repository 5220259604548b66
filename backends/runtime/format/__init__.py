"""The `.tfold` file."""
