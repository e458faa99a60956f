"""From a call's Python arguments to checked values and spans (Accelerate's Marshal). Nothing here moves data."""
