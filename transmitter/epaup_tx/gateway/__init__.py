"""A server beside an RL trainer, which answers as one vLLM would for a whole fleet of samplers."""
