"""Schedule, execute, update: what the API, the commands, jobs and the server all drive."""
