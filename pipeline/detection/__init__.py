"""Detection: views, losses, prediction and scores."""
