"""Hand-written gradients and device tuning. A test holds each to its plain definition."""
