"""Drafting: what proposes tokens, how large a tree is worth it, and when to stop trying."""
