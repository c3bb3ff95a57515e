"""What the two commands share: options, errors as exit codes, and printing."""
