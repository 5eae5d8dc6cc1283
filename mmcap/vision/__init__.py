"""From photographs to features: published backbones and a detector, in Flax."""
