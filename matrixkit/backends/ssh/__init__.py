"""A machine behind SSH. `board/` runs there, on a bare Python; the rest runs here."""
