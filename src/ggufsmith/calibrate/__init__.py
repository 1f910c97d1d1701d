"""What a model does on a text: the inputs of its matrices, and how much their outputs matter."""
