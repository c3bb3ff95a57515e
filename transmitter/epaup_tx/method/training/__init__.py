"""What `epaup-tx train` runs. Start at run.py."""
