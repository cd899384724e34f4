"""Pydantic models of JSON requests, for the server and jobs. Import them late: Pydantic is slow to load."""
