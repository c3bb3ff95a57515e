"""Matrix factoring, in numpy."""
