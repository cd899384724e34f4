"""Traced code only. The runner calls its programs, and the host fills in the tuples that they take."""
