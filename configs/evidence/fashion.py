"""Fashion-MNIST with a quarter of its test split, so that scoring does not outweigh training."""

from unbitrium_flwr.training.data import load_dataset

TEST_ROWS = 2500


def load(data_dir):
    data = load_dataset("fashion-mnist", data_dir)
    test = data.test_inputs[:TEST_ROWS], data.test_labels[:TEST_ROWS]
    return (data.train_inputs, data.train_labels), test
