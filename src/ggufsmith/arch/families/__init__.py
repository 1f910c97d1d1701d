"""The supported families. Tensor names are without the model's own prefix, such as `model.`."""
