"""Jobs made of several runs or systems: studies, comparisons and the demo."""
