"""From a document to a plan, on the host, and from the plan to one traced function."""
