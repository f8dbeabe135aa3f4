"""One budget over three tiers: device, host and disk."""
