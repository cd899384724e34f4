"""`jaxir finetune`: rows in, a LoRA adapter out."""
