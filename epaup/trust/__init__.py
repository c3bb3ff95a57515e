"""Who may sign what, and how a signature is checked."""
