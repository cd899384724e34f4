"""Pages, programs and the scheduler that the API, the commands and sessions all drive."""
