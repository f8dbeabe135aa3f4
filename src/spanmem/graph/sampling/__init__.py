"""Draws neighbourhoods, on either device."""
