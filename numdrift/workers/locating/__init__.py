"""In the reference: line an engine's recorded values up with the model's, and measure the first that is wrong."""
