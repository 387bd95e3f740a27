"""Ground shared by both sides: errors, settings, records, logging and the disk cache."""
