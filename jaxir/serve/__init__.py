"""A server for OpenAI's and Anthropic's APIs, from the `serve` extra. It decodes nothing itself."""
