"""Each API's words: a model that reads its request as a `Call`, and a `Writer` for its reply."""
