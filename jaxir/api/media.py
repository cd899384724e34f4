"""Opens models that embed, listen, see and speak. Each imports its modules when it is first called."""
