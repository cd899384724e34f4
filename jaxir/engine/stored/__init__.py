"""What a command keeps of its programs for the next start."""
