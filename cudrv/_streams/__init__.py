"""Streams (`timeline`), where they come from (`pool`), and which work must wait for which (`order`)."""
