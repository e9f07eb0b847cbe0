"""What runs on the other machine: standard library only, on Python 3.9 and later."""
