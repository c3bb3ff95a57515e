"""An export: static files that stand in for a transmitter."""
