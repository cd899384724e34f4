"""Jobs that answer a file of rows, and can be killed and resumed. docs/evaluation.md has the formats."""
