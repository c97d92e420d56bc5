"""Networks alone: encoders, heads and weight files. Imports neither Ray nor storage."""
