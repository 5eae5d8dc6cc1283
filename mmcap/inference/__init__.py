"""What users ask of a trained model: captions and log-probabilities."""
