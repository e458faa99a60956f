"""From source text to a loadable image with its signatures: compilers, the type probe and the disk cache."""
