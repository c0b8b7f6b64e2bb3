"""The command line: parse, call a public function, show the result."""
