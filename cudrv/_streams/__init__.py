"""Streams (`timeline`), where they come from (`pool`), which work must wait for which (`order`), and how long it took
(`stopwatch`)."""
