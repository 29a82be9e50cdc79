"""The work behind each public function, other than a run."""
