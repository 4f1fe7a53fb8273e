"""All code that exists only to open what earlier releases stored. Importing it loads no torch."""
