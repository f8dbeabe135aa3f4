"""Other libraries' interfaces, as adapters over spanmem."""
