"""Works out what a Jinja template expects and writes, by rendering small conversations."""
