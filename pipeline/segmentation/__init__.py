"""Semantic segmentation: its views, losses, prediction, scores and stored labels."""
