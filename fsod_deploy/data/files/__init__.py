"""Finding files, and parsing the JSON, XML, YAML and text in them."""
