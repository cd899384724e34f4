"""Host code only: which requests draft, how much, and what it costs."""
