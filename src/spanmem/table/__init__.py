"""Arrow tables on either device, and the operators on them."""
