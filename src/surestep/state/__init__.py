"""What is stored for a parameter: formats, codecs, memory layouts and the saved form."""
