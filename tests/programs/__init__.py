"""Random programs of the whole language, whose results on any device must equal the oracle's exactly."""
