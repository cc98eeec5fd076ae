"""Cost calculation, budgets, and the console and OpenTelemetry notifiers."""
