"""One reader for the data that `fit` takes: arrays, tf.data, a PyDataset or a generator."""
