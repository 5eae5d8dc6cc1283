"""Jobs made of several runs: studies and the demo."""
