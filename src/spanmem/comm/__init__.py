"""How ranks reach each other: control messages, and the lanes that carry payloads."""
