"""`jaxir compare`: several models beside a reference, one in memory at a time."""
