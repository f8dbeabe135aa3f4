"""The checked inputs of a sample: the graph (`topology`) and the call (`request`)."""
