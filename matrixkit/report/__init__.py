"""What people and programs read: live progress, and functions of a record."""
