"""cudrv against independent models, under random programs and injected faults. See docs/testing.md."""
