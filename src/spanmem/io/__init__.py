"""Files in and out, within the budget."""
