"""epaup."""
