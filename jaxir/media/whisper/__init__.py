"""Transcribes speech, with Whisper."""
