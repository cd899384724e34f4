"""An OpenAI-compatible server over the engine, from the `serve` extra. It decodes nothing itself."""
