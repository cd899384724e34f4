"""Files in, Model out: readers, the GGUF writer, architectures and weight packing."""
