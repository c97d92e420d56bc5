"""Classification: views, terms, prediction and scores."""
