"""Recording a script that calls the tracker's SDK itself."""
