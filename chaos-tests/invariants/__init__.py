"""What must hold whatever the faults."""
