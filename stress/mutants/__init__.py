"""Proof that the suite can fail: seeded defects, each of which it must catch."""
