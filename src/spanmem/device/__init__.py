"""What the machine has, and how to run code on it."""
