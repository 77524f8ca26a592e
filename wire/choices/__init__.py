"""What chat and completions, the two dialects with choices, have in common."""
