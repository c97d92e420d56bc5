"""What one worker computes: sampling, augmentation, methods, the loop, prediction and statistics. Imports no Ray."""
