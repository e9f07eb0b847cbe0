"""A machine behind SSH. `remote_host/` runs there, on a bare Python; the rest runs here."""
