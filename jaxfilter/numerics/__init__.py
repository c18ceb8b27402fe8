"""Array routines that know nothing of models. Choices by size or platform live here."""
