"""The parts of a `Publisher`: what it is asked, what it remembers, and what it answers."""
