"""What builds the site and pins the public API."""
