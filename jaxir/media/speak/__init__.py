"""Text to speech with Piper's voices, which are VITS models."""
