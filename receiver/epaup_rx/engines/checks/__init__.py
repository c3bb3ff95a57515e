"""Checks that an external engine will run an adapter as it was trained."""
