import matplotlib.pyplot as plt

import nbhelpers


def test_one_epoch_has_a_whole_number_on_its_axis(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    nbhelpers.plots.lines({"loss": {1: 0.5}}, "Loss", "epoch", "loss")
    low, high = plt.gca().get_xlim()
    assert [tick for tick in plt.gca().get_xticks() if low <= tick <= high] == [1]
    plt.close()
