"""LoRA adapters in PEFT's folders and llama.cpp's GGUF files."""
